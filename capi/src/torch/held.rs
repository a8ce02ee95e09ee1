//! Freed tensors that are kept for their own stream.
//!
//! PyTorch gives a freed block only to the stream that allocated it. So a program may use a tensor
//! on another stream, free it with no `record_stream`, and make the first stream wait only before
//! that allocates again. Sharded training does this with its gradients. The pool would give such
//! memory to a third stream, or to the driver, too early.
//!
//! Another stream can have used a tensor only if its own stream has recorded an event, or been
//! synchronised, since the allocation. Such a tensor is *held* at its free, until one of these:
//!
//! 1. Its stream allocates, by when the program has to have ordered that after every use.
//! 2. Another stream is short of memory, and is ordered after a *fence*: all the work that every
//!    stream had at some time after the free.
//! 3. The host has waited for the whole device.

use fencepool::{Event, Result};

use super::books::{Books, Key, Link, Tensor, books, link};
use super::card::Card;

/// An event for each stream that was busy at time `at`.
pub struct Fence {
    at: u64,
    events: Vec<Event>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Only memory that the requester can use with no wait. The rest stays with its stream.
    IfFree,
    Now,
}

impl Tensor {
    /// Its buffer, for the pool.
    fn let_go(self) -> fencepool::Buffer {
        self.card.held.subtract(self.buffer.len());
        self.buffer
    }
}

impl Books {
    /// Holds a freed tensor, or gives it to the pool.
    pub fn give_up(&mut self, mut tensor: Tensor) {
        let now = self.tick();
        let born = std::mem::replace(&mut tensor.at, now);
        match self.streams.get_mut(&tensor.home) {
            _ if self.captures > 0 => self.deferred.push(Tensor { at: born, ..tensor }),
            Some(home) if home.exposed_at >= born || home.link.external => home.held.push(tensor),
            _ => drop(tensor.let_go()),
        }
    }

    /// Rule 1, for what was freed by time `at`.
    pub fn release_at_home(&mut self, key: Key, at: u64) {
        if let (0, Some(home)) = (self.captures, self.streams.get_mut(&key)) {
            let count = home.held.partition_point(|tensor| tensor.at <= at);
            home.held.drain(..count).for_each(|tensor| drop(tensor.let_go()));
        }
    }

    fn release(&mut self, card: &Card, at: u64, mut free: impl FnMut(fencepool::Buffer)) {
        let is_due = |tensor: &mut Tensor| tensor.at <= at && tensor.card.device == card.device;
        for stream in self.streams.values_mut().filter(|_| self.captures == 0) {
            stream.held.extract_if(.., is_due).for_each(|tensor| free(tensor.let_go()));
        }
        self.tick();
    }
}

impl Fence {
    fn raise(card: &'static Card) -> Result<Self> {
        let books = books();
        let defaults = books.streams.keys().copied().filter(|key| matches!(key, Key::Default(_)));
        let others = books.lasting.iter().map(|&handle| Key::Handle(handle));
        let mut keys: Vec<_> = defaults.chain(others).chain([Key::Default(card.device)]).collect();
        let mut fence = Self { at: books.clock, events: Vec::new() };
        drop(books);
        keys.sort_unstable();
        keys.dedup();
        for key in keys {
            let asked = if let Key::Default(device) = key { Card::open(device)? } else { card };
            // SAFETY: these streams last.
            unsafe {
                if !asked.context.is_idle(key.handle())? {
                    fence.events.push(link(card.device, key)?.record(key)?);
                }
            }
        }
        Ok(fence)
    }

    /// The events that `requester` is not ordered after, and that have not completed.
    fn ahead_of(&self, requester: &Link) -> Vec<Event> {
        let known = requester.queue.frontier();
        let is_ahead = |event: &&Event| {
            known.epoch(event.point().timeline()) < event.point().epoch()
                && !event.is_complete().unwrap_or(false)
        };
        self.events.iter().filter(is_ahead).cloned().collect()
    }
}

/// Rule 2. A fence that the requester has yet to pass is kept for the next time.
pub fn review(card: &'static Card, requester: &Link, urgency: Urgency) -> Result<()> {
    let (earlier, has_seen_external) = match books() {
        books if books.captures > 0 || card.held.get() == 0 => return Ok(()),
        mut books => (books.fence.take(), books.has_seen_external),
    };
    let pass = |fence: Fence| {
        let (ahead, mut books) = (fence.ahead_of(requester), books());
        let passed = ahead.is_empty() || urgency == Urgency::Now;
        if passed {
            // Without an event to record, a free cannot fail.
            let free = |buffer| drop(requester.queue.enqueue().after(&ahead).free(buffer));
            books.release(card, fence.at, free);
        } else {
            // Any other is dropped after the lock.
            let _other = books.fence.replace(fence);
            drop(books);
        }
        passed
    };
    // No fence can cover a stream that may have been destroyed.
    if has_seen_external {
        return if urgency == Urgency::Now { settle(card) } else { Ok(()) };
    }
    if earlier.is_none_or(pass) && card.held.get() != 0 {
        // It fails while another library captures one of the streams, and the memory stays held.
        _ = Fence::raise(card).map(pass);
    }
    Ok(())
}

/// Rule 3. It waits only if something is held, and not during a capture.
pub fn settle(card: &'static Card) -> Result<()> {
    let at = match books() {
        books if books.captures > 0 || card.held.get() == 0 => return Ok(()),
        books => books.clock,
    };
    card.context.synchronize()?;
    let mut books = books();
    books.release(card, at, drop);
    let due =
        books.returned.extract_if(.., |(device, freed, _)| *device == card.device && *freed <= at);
    due.for_each(|(_, _, segment)| card.held.subtract(segment.size()));
    Ok(())
}
