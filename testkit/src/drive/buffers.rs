//! Every kind of buffer on the host backend, whose closures check real bytes against a plain copy.
//!
//! Memory that changes hands too early is overwritten, and the next closure to see it panics, which
//! fails its queue.

use std::cell::RefCell;
use std::ops::Range;
use std::pin::pin;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::mpsc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fencepool::backend::Slab;
use fencepool::{Buffer, Deadline, Device, Member, Pool, Properties, Queue, Result};

use super::{pick, take};

const BUDGET: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(20);

/// A buffer, and its part of what its allocation will hold when the closures so far have run.
struct Held {
    buffer: Buffer,
    expected: Rc<RefCell<Vec<Option<u8>>>>,
    range: Range<usize>,
}

impl Held {
    fn new(buffer: Buffer) -> Self {
        let len = buffer.len() as usize;
        Self { buffer, expected: Rc::new(vec![None; len].into()), range: 0..len }
    }

    fn view(&self, offset: usize, len: usize) -> Option<Self> {
        let (view, start) =
            (self.buffer.view(offset as u64, len as u64), self.range.start + offset);
        assert_eq!(view.is_ok(), offset + len <= self.range.len());
        Some(Self {
            buffer: view.ok()?,
            expected: self.expected.clone(),
            range: start..start + len,
        })
    }

    fn overwrite(&self, queue: &Queue, byte: u8) -> Result<()> {
        let now = &mut self.expected.borrow_mut()[self.range.clone()];
        let before = now.to_vec();
        now.fill(Some(byte));
        queue.submit([&self.buffer], move |[bytes]| {
            check(bytes, &before);
            bytes.fill(byte);
        })
    }
}

fn check(bytes: &[u8], expected: &[Option<u8>]) {
    assert_eq!(bytes.len(), expected.len());
    assert!(bytes.iter().zip(expected).all(|(&is, ought)| ought.is_none_or(|it| it == is)));
}

fn wrap(queue: &Queue, len: u64, returned: mpsc::Sender<Result<()>>) -> Result<Buffer> {
    let mut bytes = vec![0u8; len as usize];
    let slab = Slab::new(0, len).with_host_pointer(NonNull::from(&mut bytes[..]).cast());
    let release = move |result| {
        // A closure that came later would find these.
        bytes.fill(0xff);
        _ = returned.send(result);
    };
    // SAFETY: the vector's bytes stay where they are until the callback drops it.
    unsafe { queue.wrap(slab, Properties::HOST, release) }
}

/// Pooled, transient, awaited and external buffers, and their views. Each four bytes are one call.
pub fn buffers(input: &[u8]) {
    run(input).unwrap_or_else(|error| panic!("{error}"));
}

fn run(input: &[u8]) -> Result<()> {
    let member = if input.len().is_multiple_of(2) { Member::heap() } else { Member::direct() };
    let pool = Pool::builder(&Device::host()).budget(BUDGET).member(member).build()?;
    let queues = [pool.queue()?, pool.queue()?, pool.queue()?];
    let (mut held, (returned, returns), mut wrapped) = (Vec::<Held>::new(), mpsc::channel(), 0);
    for &[op, queue, a, b] in input.as_chunks().0.iter().take(100) {
        let (queue, size) = (&queues[usize::from(queue) % 3], 4 * u64::from(a));
        let chosen = pick(a, held.len()).map(|at| &held[at]);
        match op % 12 {
            0 | 1 => {
                // With no room, the future is dropped while it waits.
                let mut context = Context::from_waker(Waker::noop());
                if let Poll::Ready(buffer) = pin!(queue.alloc_async(size)).poll(&mut context) {
                    held.push(Held::new(buffer?));
                }
            }
            2 => held.push(Held::new(queue.alloc_transient(size)?)),
            3 => {
                held.push(Held::new(wrap(queue, size, returned.clone())?));
                wrapped += 1;
            }
            4 => held.extend(chosen.and_then(|it| it.view(b.into(), usize::from(op / 12) * 16))),
            5..9 => chosen.map_or(Ok(()), |it| it.overwrite(queue, b))?,
            9 => take(a, &mut held).into_iter().for_each(|it| queue.free(it.buffer)),
            10 => drop(take(a, &mut held)),
            _ => pool.trim(size)?,
        }
    }
    assert!(pool.stats().peak_committed_bytes <= BUDGET);

    // A queue may be parked for memory that only its own later work frees. This lets it go.
    pool.set_budget(u64::MAX)?;
    let deadline = Deadline::after(PATIENCE);
    for Held { buffer, expected, range } in held {
        buffer.read_bytes(deadline, |bytes| check(bytes, &expected.borrow()[range]))?;
    }
    queues.iter().try_for_each(|queue| queue.synchronize(deadline))?;
    (0..wrapped).try_for_each(|_| returns.recv_timeout(PATIENCE).expect("a callback was lost"))?;
    pool.close(deadline)
}
