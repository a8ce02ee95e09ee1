//! Learning the order from PyTorch's records, waits, synchronisations and captures.
//!
//! Each record and wait is repeated through the queues, with events of their own. What the pool
//! believes is then true whatever else the program does with its events.

use std::ffi::c_int;
use std::mem::take;

use fencepool::{Deadline, Event, Result};

use super::books::{Key, Link, books, link};
use super::card::{Card, settings};
use super::{held, tensors};

/// The queue to repeat a call on, if there is one that may be called now.
///
/// # Safety
///
/// The stream is alive.
unsafe fn repeat_on(device: c_int, key: Key) -> Result<Option<Link>> {
    let mut books = books();
    let lasting = books.is_lasting(key);
    books.has_seen_external |= !lasting;
    let repeats = lasting && books.captures == 0;
    drop(books);
    // SAFETY: `link` needs only a live stream, as this function does.
    repeats.then(|| unsafe { link(device, key) }).transpose()
}

fn expose(is_chosen: impl Fn(Key, &Link) -> bool) {
    let mut books = books();
    let now = books.clock;
    let chosen = books.streams.iter_mut().filter(|(key, known)| is_chosen(**key, &known.link));
    chosen.for_each(|(_, known)| known.exposed_at = now);
}

/// Records on the chosen queues, unless nothing has been allocated or freed since they last did.
fn close(is_chosen: impl Fn(Key, &Link) -> bool) -> Vec<Event> {
    let mut books = books();
    let (now, mut open) = (books.clock, Vec::new());
    for (&key, known) in &mut books.streams {
        if known.closed_at < now && is_chosen(key, &known.link) {
            known.closed_at = now;
            open.push((key, known.link.clone()));
        }
    }
    drop(books);
    // A queue that has failed says so at its next allocation.
    open.iter().filter_map(|(key, link)| link.record(*key).ok()).collect()
}

/// # Safety
///
/// The stream is alive.
pub unsafe fn recorded(event: usize, device: c_int, key: Key) -> Result<()> {
    expose(|other, _| other == key);
    forget_event(event);
    // SAFETY: PyTorch is recording on the stream, so it is alive.
    if let Some(link) = unsafe { repeat_on(device, key)? } {
        let ours = link.record(key)?;
        let _replaced = books().events.insert(event, ours);
    }
    Ok(())
}

/// # Safety
///
/// The stream is alive.
pub unsafe fn waited(event: usize, device: c_int, key: Key) -> Result<()> {
    let ours = books().events.get(&event).cloned();
    // SAFETY: PyTorch is making the stream wait, so it is alive.
    match (ours, unsafe { repeat_on(device, key)? }) {
        // SAFETY: it is still alive, and `link.card` is its device.
        (Some(ours), Some(link)) if !unsafe { link.card.context.is_capturing(key.handle())? } => {
            link.queue.wait(&ours)
        }
        _ => Ok(()),
    }
}

pub fn forget_event(event: usize) {
    // Dropped after the lock.
    let _ours = books().events.remove(&event);
}

/// The host is about to wait for a stream. An event ahead of that wait lets the pool see at once
/// that the stream's frees have completed.
pub fn synchronizing_stream(key: Key) {
    expose(|other, _| other == key);
    if books().captures == 0 {
        close(|other, _| other == key);
    }
}

pub fn synchronizing_device(card: &'static Card) -> Result<()> {
    let is_here = |_, link: &Link| link.card.device == card.device;
    expose(is_here);
    held::settle(card)?;
    if books().captures == 0 {
        close(is_here);
    }
    Ok(())
}

/// Until the capture ends, frees are deferred and allocations take only completed memory. Every
/// earlier free is behind an event by then, so the pool has no reason to touch a captured stream.
pub fn begin_capture() {
    let mut books = books();
    books.captures += 1;
    if books.captures == 1 {
        books.tick();
        drop(books);
        close(|_, _| true);
    }
}

pub fn end_capture() -> Result<()> {
    let mut books = books();
    books.captures = books.captures.saturating_sub(1);
    let deferred = if books.captures == 0 { take(&mut books.deferred) } else { Vec::new() };
    drop(books);
    // Each has to be tried, since dropping one would free it too early.
    let ends: Vec<_> = deferred.into_iter().map(tensors::finish_free).collect();
    ends.into_iter().collect()
}

/// Waits for all work, and gives all free memory back. During a capture it does nothing. With
/// `patient`, it waits as `cudaFree` does, and not only until the time-out.
pub fn empty_cache(patient: bool) -> Result<()> {
    if books().captures > 0 {
        return Ok(());
    }
    let deadline = Deadline::after(settings()?.timeout);
    let cards = Card::all();
    cards.iter().try_for_each(|card| held::settle(card))?;
    books().tick();
    let ends = close(|_, _| true);
    cards.iter().filter(|_| patient).try_for_each(|card| card.context.synchronize())?;
    let ended = ends.iter().try_for_each(|event| event.synchronize(deadline));
    cards.iter().try_for_each(|card| card.trim(0)).and(ended)
}
