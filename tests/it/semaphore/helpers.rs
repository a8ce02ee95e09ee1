//! The threads that run callbacks on the library's account.

use std::sync::{Barrier, Mutex};

use fencepool::Properties;
use fencepool::backend::Slab;

use super::descriptors::{event, set};
use super::resources::{alone, eventually, threads};
use super::*;
use crate::allocations;

fn wrap(queue: &Queue, release: impl FnOnce() + Send + 'static) -> Result<fencepool::Buffer> {
    // SAFETY: the slab has no memory behind it, and nothing touches it.
    unsafe { queue.wrap(Slab::new(1, 256), Properties::DEVICE, |_| release()) }
}

#[test]
fn callbacks_that_block_hold_up_no_other_and_their_threads_go_away() {
    alone("helpers::callbacks_that_block_hold_up_no_other_and_their_threads_go_away", || {
        const EACH: usize = 8;
        let (before, (sim, _pool, [queue])) = (threads(), simulated());
        let (all_at_once, (tell, told)) = (Arc::new(Barrier::new(3 * EACH)), channel());
        let meet = || {
            let (barrier, tell) = (all_at_once.clone(), tell.clone());
            move || tell.send(barrier.wait()).unwrap()
        };
        let (imported, event) = (semaphores::<EACH>(), event());
        for semaphore in &imported {
            let (timed_out, readable) = (meet(), meet());
            semaphore.at(2).on_reached(Deadline::after(10 * MOMENT), move |_| timed_out())?;
            semaphore.at(1).on_reached(Deadline::NEVER, move |_| readable())?;
            semaphore.import_fd(1, &event)?;
            drop(wrap(&queue, meet())?);
        }
        set(&event);
        let ended = std::cell::Cell::new(0);
        eventually(|| {
            sim.complete_all();
            ended.set(ended.get() + told.try_iter().count());
            ended.get() == 3 * EACH
        });
        eventually(|| threads() == before);
        Ok(())
    });
}

#[test]
fn a_burst_of_releases_allocates_nothing_and_takes_few_threads() {
    alone("helpers::a_burst_of_releases_allocates_nothing_and_takes_few_threads", || {
        const BUFFERS: usize = 10_000;
        let (queue, used) = (Device::host().queue()?, Arc::new(Mutex::new(Vec::new())));
        let note = |_| {
            let used = used.clone();
            wrap(&queue, move || used.lock().unwrap().push(std::thread::current().id()))
        };
        let (before, buffers) = (threads(), (0..BUFFERS).map(note).collect::<Result<Vec<_>>>()?);
        assert_eq!(threads(), before + 1);
        assert_eq!(allocations::during(|| drop(buffers)), 0);
        eventually(|| used.lock().unwrap().len() == BUFFERS);
        // A thread that loses its processor for a millisecond counts as blocked.
        let used: std::collections::HashSet<_> = used.lock().unwrap().drain(..).collect();
        assert!(used.len() <= BUFFERS / 100, "{}", used.len());
        eventually(|| threads() == before);
        Ok(())
    });
}
