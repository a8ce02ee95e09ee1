//! Holds that end in an error.
//!
//! A stream cannot skip work, so the driver runs on past such a hold, and so do the streams that
//! wait for it. Each marker behind it, on any stream, has to report the error itself.

use std::sync::Arc;

use crate::sync::shim::Mutex;
use crate::{Error, Result};

/// The holds of one stream, numbered from 1.
#[derive(Debug, Default)]
pub struct Holds(Mutex<Count>);

#[derive(Debug, Default)]
struct Count {
    begun: u64,
    open: u64,
    /// The earliest that ended in an error.
    breach: Option<(u64, Error)>,
}

impl Count {
    fn breach_up_to(&self, last: u64) -> Option<&Error> {
        self.breach.as_ref().filter(|(number, _)| *number <= last).map(|(_, error)| error)
    }
}

impl Holds {
    pub fn begin(&self) -> u64 {
        let mut count = self.0.lock();
        count.open += 1;
        count.begun += 1;
        count.begun
    }

    /// Call it before the stream is let go, so that whoever sees later work complete sees this.
    pub fn end(&self, number: u64, outcome: &Result<()>) {
        let mut count = self.0.lock();
        count.open -= 1;
        if let (Err(error), None) = (outcome, count.breach_up_to(number)) {
            count.breach = Some((number, error.clone()));
        }
    }
}

/// The holds that some work is ordered after: for each stream, the number of the last.
#[derive(Clone, Debug, Default)]
pub struct Behind(Vec<(Arc<Holds>, u64)>);

impl Behind {
    pub fn add(&mut self, holds: &Arc<Holds>, number: u64) {
        match self.0.iter_mut().find(|(known, _)| Arc::ptr_eq(known, holds)) {
            Some((_, last)) => *last = number.max(*last),
            None => self.0.push((holds.clone(), number)),
        }
    }

    pub fn join(&mut self, other: &Self) {
        self.prune();
        other.0.iter().for_each(|(holds, last)| self.add(holds, *last));
    }

    /// Forgets the streams whose holds have all ended well.
    pub fn prune(&mut self) {
        self.0.retain(|(holds, last)| {
            let count = holds.0.lock();
            count.open > 0 || count.breach_up_to(*last).is_some()
        });
    }

    pub fn check(&self) -> Result<()> {
        let mut breaches = self.0.iter();
        breaches
            .find_map(|(holds, last)| holds.0.lock().breach_up_to(*last).cloned())
            .map_or(Ok(()), Err)
    }
}
