//! Several timepoints at once.

use std::ops::Deref;
use std::sync::Arc;

use super::shared::TIMED_OUT;
use super::{Compatibility, Role, Timepoint, Waiter};
use crate::sync::shim::Mutex;
use crate::sync::{Deadline, Notification, Os};
use crate::{Error, Result};

/// A list of timepoints, on any semaphores. It reads as a slice.
#[derive(Clone, Debug, Default)]
pub struct Timepoints(Vec<Timepoint>);

impl Timepoints {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an entry at the end.
    pub fn push(&mut self, timepoint: Timepoint) {
        self.0.push(timepoint);
    }

    /// Removes an entry in constant time: the last takes its place. `None` if there is none.
    pub fn swap_remove(&mut self, index: usize) -> Option<Timepoint> {
        (index < self.0.len()).then(|| self.0.swap_remove(index))
    }

    /// Whether every entry has been reached. `false` if any has failed.
    pub fn poll(&self) -> bool {
        self.iter().all(|entry| matches!(entry.is_reached(), Ok(true)))
    }

    /// Signals each entry from the host, in order.
    ///
    /// # Errors
    ///
    /// The first error of [`Semaphore::signal`](crate::Semaphore::signal). The entries before that
    /// one have been signalled, and those after it have not.
    pub fn signal(&self) -> Result<()> {
        self.iter().try_for_each(|entry| entry.shared.signal(entry.value, None))
    }

    /// [Fails](crate::Semaphore::fail) the semaphore of every entry.
    pub fn fail(&self, error: Error) {
        self.iter().for_each(|entry| entry.shared.fail(error.clone()));
    }

    /// Blocks until every entry has been reached. An empty list succeeds at once.
    ///
    /// # Errors
    ///
    /// As for [`Timepoint::wait`], as soon as any entry fails.
    pub fn wait_all(&self, deadline: Deadline) -> Result<()> {
        self.wait(self.len(), deadline).map(drop)
    }

    /// Blocks until some entry has been reached, and returns the index of the first that has.
    ///
    /// # Errors
    ///
    /// As for [`wait_all`](Self::wait_all), even if another entry has been reached.
    /// [`Invalid`](crate::ErrorKind::Invalid) for an empty list.
    pub fn wait_any(&self, deadline: Deadline) -> Result<usize> {
        if self.is_empty() {
            return Err(Error::invalid("a wait for any of no timepoints could never end"));
        }
        self.wait(1, deadline)
    }

    /// Blocks until `needed` entries have been reached, and returns the index of the first.
    fn wait(&self, needed: usize, deadline: Deadline) -> Result<usize> {
        for entry in self {
            entry.shared.compatibility.require(Compatibility::HOST_WAIT)?;
            entry.shared.poll();
        }
        let check = || {
            let (mut count, mut first) = (0, None);
            for (index, entry) in self.iter().enumerate() {
                match entry.shared.observe(entry.value) {
                    Ok(value) if value < entry.value => {}
                    Ok(_) => (count, first) = (count + 1, first.or(Some(index))),
                    Err(error) => return Some(Err(error)),
                }
            }
            (count >= needed).then_some(Ok(first.unwrap_or(0)))
        };
        if let Some(outcome) = check() {
            return outcome;
        }
        // A check reads the whole list, so the thread is woken only for one that will end the wait.
        let countdown = Arc::new(Countdown::new(needed));
        let mut keys = Vec::with_capacity(2 * self.len());
        for entry in self {
            let (first, second, same) = (countdown.clone(), countdown.clone(), entry.clone());
            let reached = Waiter::new(Role::Wake, move |outcome| first.count(outcome));
            // This one hears of a failure that comes after the entry has been reached.
            let failed_later = Waiter::new(Role::Wake, move |_| {
                if same.shared.observe(same.value).is_err() {
                    second.ended.signal();
                }
            });
            for (value, waiter) in [(entry.value, reached), (u64::MAX, failed_later)] {
                keys.extend(entry.shared.register(value, waiter).map(|key| (entry, key)));
            }
        }
        let outcome = countdown.ended.wait_until(deadline, check);
        keys.into_iter().for_each(|(entry, key)| drop(entry.shared.withdraw(key)));
        outcome.unwrap_or(Err(TIMED_OUT))
    }
}

/// Wakes the thread that waits for a list, when enough entries have been reached or one has failed.
struct Countdown {
    /// Its lock also carries each signal to whoever counts the last.
    left: Mutex<usize>,
    ended: Notification<Os>,
}

impl Countdown {
    fn new(needed: usize) -> Self {
        Self { left: Mutex::new(needed), ended: Notification::new() }
    }

    fn count(&self, outcome: Result<()>) {
        let mut left = self.left.lock();
        *left = outcome.map_or(0, |()| left.saturating_sub(1));
        let has_ended = *left == 0;
        drop(left);
        if has_ended {
            self.ended.signal();
        }
    }
}

impl Deref for Timepoints {
    type Target = [Timepoint];

    fn deref(&self) -> &[Timepoint] {
        &self.0
    }
}

impl FromIterator<Timepoint> for Timepoints {
    fn from_iter<I: IntoIterator<Item = Timepoint>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl<const N: usize> From<[Timepoint; N]> for Timepoints {
    fn from(entries: [Timepoint; N]) -> Self {
        Self(entries.into())
    }
}

impl<'a> IntoIterator for &'a Timepoints {
    type Item = &'a Timepoint;
    type IntoIter = std::slice::Iter<'a, Timepoint>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
