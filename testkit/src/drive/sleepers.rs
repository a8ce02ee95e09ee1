//! Requests that stay asleep while other operations go on: futures, polled after each.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use fencepool::{Buffer, Deadline, Result};

use super::verdict::{Answer, on_a_queue};
use super::world::World;
use crate::op::Ask;

/// A new one takes the place of the oldest, which is dropped.
const MOST: usize = 3;

pub struct Sleeper {
    pub queue: usize,
    ask: Ask,
    future: Pin<Box<dyn Future<Output = Result<Buffer>>>>,
}

impl World<'_> {
    /// Its first poll comes with the others', at the end of the operation.
    pub fn alloc_async(&mut self, queue: usize, ask: Ask) {
        let (ask, on) = (self.aim(ask), self.queues[queue].clone());
        let request = ask.request(self.setup.unit).deadline(Deadline::NEVER);
        let future = Box::pin(async move { on.alloc_async(request).await });
        self.sleepers.drain(..(self.sleepers.len() + 1).saturating_sub(MOST));
        self.sleepers.push(Sleeper { queue, ask: on_a_queue(ask), future });
    }

    /// Oldest first, which is their order in a fair pool's line.
    pub fn poll_sleepers(&mut self) {
        let mut at = 0;
        while let Some(&Sleeper { queue, ask, .. }) = self.sleepers.get(at) {
            let case = self.open_case(ask, Some(self.lane(queue)), at);
            let polled =
                self.sleepers[at].future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let Poll::Ready(result) = polled else {
                self.judge(&case, Answer::Asleep);
                at += 1;
                continue;
            };
            self.sleepers.remove(at);
            match result {
                Ok(buffer) => {
                    self.served(&case, None);
                    self.grant(queue, buffer, ask);
                }
                Err(error) => self.failed(&case, &error),
            }
        }
    }
}
