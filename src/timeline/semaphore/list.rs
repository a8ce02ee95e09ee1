//! Several timepoints at once.

use std::ops::Deref;
use std::sync::Arc;

use super::shared::TIMED_OUT;
use super::{Compatibility, Role, Timepoint, Waiter};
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
        self.wait(deadline, |count, _| (count == self.len()).then_some(()))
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
        self.wait(deadline, |_, first| first)
    }

    /// `enough` is given how many entries have been reached, and the first of them.
    fn wait<T>(
        &self,
        deadline: Deadline,
        enough: impl Fn(usize, Option<usize>) -> Option<T>,
    ) -> Result<T> {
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
            enough(count, first).map(Ok)
        };
        if let Some(outcome) = check() {
            return outcome;
        }
        let changed = Arc::new(Notification::<Os>::new());
        let mut keys = Vec::with_capacity(2 * self.len());
        for entry in self {
            // The second hears of a failure that comes after the entry has been reached.
            for value in [entry.value, u64::MAX] {
                let changed = changed.clone();
                let waiter = Waiter::new(Role::Wake, move |_| changed.signal());
                let key = entry.shared.register(value, waiter);
                keys.extend(key.map(|key| (entry, key)));
            }
        }
        let outcome = changed.wait_until(deadline, check);
        keys.into_iter().for_each(|(entry, key)| drop(entry.shared.withdraw(key)));
        outcome.unwrap_or(Err(TIMED_OUT))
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
