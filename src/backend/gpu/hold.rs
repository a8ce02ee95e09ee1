//! Holding a stream until the host lets it go.
//!
//! The stream waits for a word in host memory. A host function that blocks would be simpler, but a
//! driver may run them all on one thread, and then one held stream holds every other.
//!
//! Freeing memory or destroying a stream may wait for the whole device, and so for a held stream,
//! and so perhaps for the very thread that is freeing. Such calls go through [`when_none`].

use std::collections::VecDeque;
use std::sync::Arc;

use super::device::Device;
use super::driver::{Handle, Word};
use super::process;
use crate::backend::Completion;
use crate::sync::dispatcher;
use crate::sync::shim::Ordering::{Relaxed, Release};
use crate::sync::shim::{AtomicU64, Mutex, MutexGuard, global};
use crate::{Error, ErrorKind, Result};

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Default)]
struct Holds {
    count: usize,
    deferred: VecDeque<Job>,
}

// One for the process, since a stream can wait for a held stream of another device. The lock is
// kept while a job runs, so that no hold begins meanwhile.
global!(HOLDS: Mutex<Holds> = Mutex::default());

/// Runs a driver call that may wait for the device: now if no stream is held, and otherwise after
/// the last is let go, when its error is lost. Such calls run in the order they came.
pub fn when_none(job: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    process::check()?;
    let mut holds = caught_up();
    if holds.count == 0 {
        return job();
    }
    holds.deferred.push_back(Box::new(job));
    Ok(())
}

/// Runs such a call now, unless a stream is held.
pub fn unless_any<T>(call: impl FnOnce() -> T) -> Option<T> {
    let holds = caught_up();
    (holds.count == 0).then(call)
}

/// Takes the lock. If no stream is held, the calls that were put off have been made.
fn caught_up() -> MutexGuard<'static, Holds> {
    let mut holds = HOLDS.lock();
    if holds.count == 0 {
        holds.deferred.drain(..).for_each(|job| _ = job());
    }
    holds
}

/// A word that only grows. Each hold waits for its next value, so it can be used again at once,
/// even if the last stream has not got as far as its wait.
#[derive(Debug)]
pub struct Latch {
    word: Word,
    value: u64,
}

impl Latch {
    fn new(word: Word) -> Self {
        let latch = Self { word, value: 0 };
        latch.host().store(0, Relaxed);
        latch
    }

    fn host(&self) -> &AtomicU64 {
        // SAFETY: the word is aligned, and lasts as long as the device that owns this latch.
        unsafe { AtomicU64::from_ptr(self.word.host.as_ptr()) }
    }
}

/// Lets the stream go when it is dropped: a stream cannot skip its work, so there is no other way
/// for a hold to end.
struct Hold {
    device: Arc<Device>,
    latch: Option<Latch>,
}

/// # Safety
///
/// `stream` is a live stream of `device`.
pub unsafe fn begin(device: &Arc<Device>, stream: Handle) -> Result<Completion> {
    if !device.abilities.wait_value {
        let cause = "this device's streams cannot wait for a value, and so not for the host";
        return Err(Error::fixed(ErrorKind::Unsupported, cause));
    }
    let latch = spare_latch(device)?;
    let (word, value) = (latch.word.device, latch.value + 1);
    HOLDS.lock().count += 1;
    let hold = Hold { device: device.clone(), latch: Some(latch) };
    // SAFETY: the caller vouches for the stream, and the word is never freed.
    device.call(|driver| unsafe { driver.wait_value(stream, word, value) })?;
    Ok(Box::new(move |_| drop(hold)))
}

fn spare_latch(device: &Device) -> Result<Latch> {
    loop {
        if let Some(latch) = device.latches.lock().pop() {
            return Ok(latch);
        }
        let words = device.call(|driver| driver.words())?;
        device.latches.lock().extend(words.into_iter().map(Latch::new));
    }
}

impl Drop for Hold {
    /// Makes no driver call, since a host function may be what lets the stream go.
    fn drop(&mut self) {
        let (Ok(_visit), Some(mut latch)) = (process::Visit::begin(), self.latch.take()) else {
            return;
        };
        latch.value += 1;
        // Release: pairs with the device's read, so the stream's work sees what the host wrote.
        latch.host().store(latch.value, Release);
        self.device.latches.lock().push(latch);
        let mut holds = HOLDS.lock();
        holds.count -= 1;
        if holds.count == 0 && !holds.deferred.is_empty() {
            // If no thread can be had, the jobs wait for the next such call.
            let _ = dispatcher::spawn(|| drop(caught_up()));
        }
    }
}
