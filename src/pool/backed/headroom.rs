//! The part of the budget that only higher priorities may use.
//!
//! It limits live bytes and not committed ones, since what a pool has cached serves any priority.

use super::budget::Lack;
use super::{Core, Refusal};
use crate::sync::shim::{Mutex, MutexGuard};
use crate::{Error, Result};

pub struct Headroom {
    /// Bytes, each with the lowest priority that may use them.
    parts: Box<[(u64, u8)]>,
    /// Held from the count of live bytes to the end of the try, so two cannot pass on one count.
    door: Mutex<()>,
}

/// Lets one try go ahead. A request that may use the whole budget holds nothing.
pub type Pass<'a> = Option<MutexGuard<'a, ()>>;

impl Headroom {
    pub fn new(parts: &[(u64, u8)], budget: u64) -> Result<Self> {
        let headroom = Self { parts: parts.into(), door: Mutex::default() };
        if parts.iter().any(|&(_, priority)| priority == 0) {
            Err(Error::invalid("every request may use headroom for priority 0: name a higher one"))
        } else if !parts.is_empty() && budget == u64::MAX {
            Err(Error::invalid("headroom is a part of the budget: give the pool a budget"))
        } else if headroom.kept_from(0) > budget {
            Err(Error::invalid("the headroom is above the budget: lower it, or raise the budget"))
        } else {
            Ok(headroom)
        }
    }

    /// The lowest priority that may use the whole budget.
    pub fn floor(&self) -> u8 {
        self.parts.iter().map(|&(_, priority)| priority).max().unwrap_or(0)
    }

    pub fn kept_from(&self, priority: u8) -> u64 {
        let kept = self.parts.iter().filter(|&&(_, lowest)| priority < lowest);
        kept.fold(0, |sum, &(bytes, _)| sum.saturating_add(bytes))
    }
}

impl Core {
    /// The bytes that may be live once a request of this priority is served, if that ever can be.
    pub(super) fn check_share(&self, priority: u8, bytes: u64) -> Result<u64> {
        let kept = self.headroom.kept_from(priority);
        if kept == 0 {
            return Ok(u64::MAX);
        }
        let name = &"the budget less the headroom for higher priorities";
        let share = self.budget.limit().saturating_sub(kept);
        if bytes > share { Err(Error::too_large(bytes, name, share)) } else { Ok(share) }
    }

    /// Whether `bytes` more may be live, for a request of this priority whose buffer has `held`
    /// already. An error means never.
    pub(super) fn leave_headroom(
        &self,
        priority: u8,
        held: u64,
        bytes: u64,
    ) -> Result<Result<Pass<'_>, Refusal>> {
        let kept = self.headroom.kept_from(priority);
        if kept == 0 {
            return Ok(Ok(None));
        }
        let share = self.check_share(priority, held + bytes)?;
        let door = self.headroom.door.lock();
        let mut totals = self.survey().totals;
        if totals.reserved + totals.quarantined + bytes > share {
            // Only a release can serve it, but a failure can end it (promise 7).
            self.arm(&self.pending());
            totals = self.survey().totals;
        }
        let room = share.saturating_sub(totals.quarantined);
        if held + bytes > room {
            return Err(Error::quarantined(held + bytes, room));
        }
        Ok(match (totals.reserved + bytes).saturating_sub(room) {
            0 => Ok(Some(door)),
            over => Err(Refusal {
                lack: Some(Lack::Budget(over)),
                is_pending: false,
                bytes: bytes + kept,
                ..Refusal::MOMENTARY
            }),
        })
    }
}
