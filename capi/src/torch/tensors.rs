//! Allocation and free: of tensors, and of the segments that PyTorch's private pools are made of.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use fencepool::{Buffer, DeviceWait, Error, ErrorKind, Frontier, Request, Result};

use super::books::{Books, Key, Link, Tensor, books, link};
use super::card::Card;
use super::held::{self, Urgency};
use crate::status::invalid;

/// Whole pages keep a segment from sharing one with a tensor.
const SEGMENT_ALIGNMENT: u64 = 2 << 20;

/// Whether a request looks at the device's free memory, and at what is held, before the pool grows.
#[derive(Clone, Copy, PartialEq)]
pub enum Care {
    PoolOnly,
    MakeRoom,
}

fn not_live(address: u64) -> Error {
    invalid(format_args!("the pointer {address:#x} is foreign, or was already freed"))
}

/// Returns the address, and the bytes that the pool has committed.
///
/// # Safety
///
/// The stream is alive.
pub unsafe fn alloc(
    device: c_int,
    home: Key,
    (size, alignment): (u64, u64),
    care: Care,
) -> Result<(u64, u64)> {
    // Sizes are multiples of the alignment, so addresses are too, unless a slab's is not. Asking for
    // it would take the request off the pool's steady path.
    let request = Request::new(size).pending_only(true);
    let is_aligned = |buffer: &Buffer| buffer.address().is_multiple_of(alignment);
    {
        let mut books = books();
        if let Some(&Link { card, ref queue, .. }) = books.steady(device, home, size)
            && let Some(buffer) = queue.alloc_at_hand(request).filter(is_aligned)
        {
            return Ok(books.grant(buffer, card, home));
        }
    }
    // SAFETY: `home` is alive for the whole of this call.
    let (link, capturing) = unsafe { enter(device, home)? };
    let card = if link.card.device == device { link.card } else { Card::open(device)? };
    let ask = |request: Request| match (capturing, link.external) {
        // Completed memory needs no call on any stream.
        (true, _) => link.queue.adopt(card.pool.allocate(request, &Frontier::new())?),
        // A wait on the queue would not hold up the external stream.
        (_, true) => {
            link.queue.enqueue().pool(&card.pool).alloc(request.device_wait(DeviceWait::Never))
        }
        _ => link.queue.enqueue().pool(&card.pool).alloc(request),
    };
    let attempt = || {
        let buffer = ask(request)?;
        if is_aligned(&buffer) {
            return Ok(buffer);
        }
        drop(buffer);
        ask(request.alignment(alignment))
    };
    let buffer = match care {
        Care::PoolOnly => attempt()?,
        Care::MakeRoom => with_room(card, &link, size, attempt)?,
    };
    Ok(books().grant(buffer, card, home))
}

impl Books {
    /// A stream's queue, if [`enter`] and [`with_room`] have nothing to do ahead of a request.
    fn steady(&self, device: c_int, key: Key, size: u64) -> Option<&Link> {
        let known = self.streams.get(&key).filter(|_| self.captures == 0)?;
        let Link { card, external, .. } = known.link;
        let needed = size.saturating_add(card.live.get() + card.held.get());
        let fits = card.device == device && needed <= card.committed.load(Relaxed);
        (fits && !external && known.held.is_empty()).then_some(&known.link)
    }

    #[inline]
    fn grant(&mut self, buffer: Buffer, card: &'static Card, home: Key) -> (u64, u64) {
        let (address, at) = (buffer.address(), self.tick());
        card.live.add(buffer.len());
        self.tensors.insert(address, Tensor { buffer, card, home, at, visitors: Vec::new() });
        (address, card.committed.load(Relaxed))
    }
}

/// Gives the pool what was held for a stream that is about to allocate, and says whether a capture
/// is under way.
///
/// # Safety
///
/// The stream is alive.
unsafe fn enter(device: c_int, key: Key) -> Result<(Link, bool)> {
    let mut books = books();
    let (capturing, now) = (books.captures > 0, books.clock);
    let Some(known) = books.streams.get_mut(&key) else {
        drop(books);
        // SAFETY: both need only that the stream is alive during this call.
        return unsafe { link(device, key).and_then(|_| enter(device, key)) };
    };
    let link = known.link.clone();
    if link.external && !capturing {
        let (last, has_freed) = (known.id, !known.held.is_empty());
        drop(books);
        // SAFETY: the stream is alive during this call. Only its id is kept.
        let id = unsafe { link.card.cuda.stream_id(key.handle())? };
        if last.is_some_and(|last| last != id) {
            // This stream has the handle of a destroyed one, and is not ordered after its work.
            link.card.context.synchronize()?;
        }
        if has_freed {
            // SAFETY: `link` is the queue of `key`, whose stream is still alive.
            unsafe { link.catch_up(key)? };
        }
        books = super::books::books();
        books.streams.entry(key).and_modify(|known| known.id = Some(id));
    } else if known.held.is_empty() {
        return Ok((link, capturing));
    }
    books.release_at_home(key, now);
    Ok((link, books.captures > 0))
}

/// Runs a request so that held memory does not make it grow the pool or fail, and so that one which
/// cannot fit fails without waiting. It makes no driver call unless the pool has to grow.
fn with_room<T>(
    card: &'static Card,
    link: &Link,
    size: u64,
    attempt: impl Fn() -> Result<T>,
) -> Result<T> {
    let (live, held) = (card.live.get(), card.held.get());
    let (needed, committed) = (live.saturating_add(size), card.committed.load(Relaxed));
    if needed.saturating_add(held) > committed {
        let room = card.room()?.max(card.committed.load(Relaxed));
        if needed > room {
            let cause =
                format!("with {live} bytes live, {size} more would pass the {room} there are");
            return Err(Error::new(ErrorKind::OutOfMemory, cause));
        }
        let urgency = if needed + held > room { Urgency::Now } else { Urgency::IfFree };
        held::review(card, link, urgency)?;
    }
    let granted = attempt().or_else(|error| {
        if error.kind() != ErrorKind::OutOfMemory || card.held.get() == 0 {
            return Err(error);
        }
        held::review(card, link, Urgency::Now).and_then(|()| attempt())
    })?;
    if card.read_committed() > committed {
        // Gaps made it grow. This is for the requests that follow.
        held::review(card, link, Urgency::IfFree)?;
    }
    Ok(granted)
}

pub fn free(address: u64) -> Result<()> {
    let mut books = books();
    let tensor = books.tensors.remove(&address).ok_or_else(|| not_live(address))?;
    tensor.card.live.subtract(tensor.buffer.len());
    tensor.card.held.add(tensor.buffer.len());
    if books.captures > 0 {
        books.deferred.push(tensor);
    } else if tensor.visitors.is_empty() {
        books.give_up(tensor);
    } else {
        drop(books);
        finish_free(tensor)?;
    }
    Ok(())
}

/// The rest of a free that was deferred, or that has to call the driver.
pub fn finish_free(mut tensor: Tensor) -> Result<()> {
    while let Some(key) = tensor.visitors.pop() {
        let link = books().streams.get(&key).map(|known| known.link.clone());
        // SAFETY: PyTorch too records on such a stream at the free, unless it was forgotten.
        if let Some(Err(error)) = link.map(|link| unsafe { link.catch_up(key) }) {
            // Nothing can tell when the stream is done with it.
            std::mem::forget(tensor);
            return Err(error);
        }
    }
    books().give_up(tensor);
    Ok(())
}

/// As in PyTorch's own allocator, a pointer from elsewhere is ignored.
///
/// # Safety
///
/// The stream is alive, and stays so until the tensor is freed or the stream forgotten.
pub unsafe fn record_stream(address: u64, user: Key) -> Result<()> {
    let found = books().tensors.get(&address).map(|tensor| (tensor.card.device, tensor.home));
    let Some((device, _)) = found.filter(|&(_, home)| home != user) else { return Ok(()) };
    // SAFETY: `user` is alive, and is borrowed only if it lasts.
    let link = unsafe { link(device, user)? };
    let mut books = books();
    let tensor = books.tensors.get_mut(&address).ok_or_else(|| not_live(address))?;
    link.queue.record_use(&tensor.buffer);
    if link.external && !tensor.visitors.contains(&user) {
        tensor.visitors.push(user);
    }
    Ok(())
}

/// Lets go of a stream that is about to be destroyed.
///
/// # Safety
///
/// The stream is alive.
pub unsafe fn forget(handle: usize) -> Result<()> {
    let key = Key::Handle(handle);
    let link = books().streams.get(&key).map(|known| known.link.clone());
    // SAFETY: `link` is the queue of `key`, whose stream is yet to be destroyed.
    link.iter().try_for_each(|link| unsafe { link.catch_up(key) })?;
    let mut books = books();
    books.release_at_home(key, u64::MAX);
    books.lasting.remove(&handle);
    books.streams.remove(&key);
    // `link` goes after the lock, and its queue with it.
    Ok(())
}

/// Memory that no work touches, since a graph that has it may be launched on any stream. Returns
/// the address, and the bytes that the pool has committed.
pub fn alloc_segment(device: c_int, size: u64) -> Result<(u64, u64)> {
    // SAFETY: a default stream is never destroyed.
    let link = unsafe { link(device, Key::Default(device))? };
    let request = Request::new(size).alignment(SEGMENT_ALIGNMENT).pending_only(true);
    let card = link.card;
    let segment = with_room(card, &link, size, || card.pool.allocate(request, &Frontier::new()))?;
    let address = segment.address();
    let mut books = books();
    card.live.add(segment.size());
    books.segments.insert(address, segment);
    Ok((address, card.committed.load(Relaxed)))
}

/// Waits for the device, as `cudaFree` does.
pub fn free_segment(device: c_int, address: u64) -> Result<()> {
    let (card, mut books) = (Card::open(device)?, books());
    let segment = books.segments.remove(&address).ok_or_else(|| not_live(address))?;
    card.live.subtract(segment.size());
    card.held.add(segment.size());
    let at = books.tick();
    books.returned.push((device, at, segment));
    drop(books);
    held::settle(card)
}
