//! What a pool reports to a dashboard, and to a request that it cannot serve.

use super::budget::Lack;
use super::{Core, Pool, Refusal};
use crate::error::Subject;
use crate::pool::Survey;
use crate::{Error, Request, Result, Shortage};

/// One member's part of the [`Stats`](crate::Stats) of the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStats {
    /// Bytes in live reservations and buffers.
    pub reserved_bytes: u64,
    /// Bytes that are cached, whether idle or pending.
    pub free_bytes: u64,
    /// The part of `free_bytes` that is not known to have completed.
    pub pending_bytes: u64,
    /// Bytes that a failed timeline may still touch.
    pub quarantined_bytes: u64,
    /// Bytes held from the backend.
    pub committed_bytes: u64,
    /// Bytes that it has given back for a sleep.
    pub sleeping_bytes: u64,
    /// Live reservations and buffers.
    pub reservations: u64,
}

impl Pool {
    /// The accounts of each member, in the order that they were added.
    pub fn member_stats(&self) -> Vec<MemberStats> {
        let ledger = self.core.budget.ledger();
        let members = self.core.routes.iter().enumerate().map(|(account, route)| {
            let mut survey = Survey::default();
            route.all_shards().for_each(|shard| shard.allocator().survey(&mut survey));
            let totals = survey.totals;
            let sleeping_bytes = route.all_shards().map(|shard| shard.backing.asleep()).sum();
            MemberStats {
                reserved_bytes: totals.reserved,
                free_bytes: totals.idle + totals.pending,
                pending_bytes: totals.pending,
                quarantined_bytes: totals.quarantined,
                committed_bytes: ledger.held_by(account) - sleeping_bytes,
                sleeping_bytes,
                reservations: totals.reservations,
            }
        });
        members.collect()
    }

    /// Each [`tag`](Request::tag) that has been served, in alphabetical order, with its part of
    /// [`reserved_bytes`](crate::Stats::reserved_bytes).
    pub fn live_by_tag(&self) -> Vec<(&'static str, u64)> {
        self.core.meter.live_by_tag()
    }

    /// Returns [`peak_reserved_bytes`](crate::Stats::peak_reserved_bytes), and starts it again from
    /// the bytes that are live now. No allocation falls between the two.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the pool does not
    /// [`track_peak`](crate::PoolBuilder::track_peak).
    pub fn reset_peak(&self) -> Result<u64> {
        let text = "the pool does not track its live peak: build it with `track_peak(true)`";
        self.core.meter.reset_peak().ok_or(Error::invalid(text))
    }
}

impl Core {
    /// With no request, it is the pool's closing that the memory holds up.
    pub(super) fn shortage(&self, refused: Option<(&Request, Refusal)>) -> Shortage {
        let size = refused.map_or(0, |(request, _)| request.size);
        let is_over = refused.is_some_and(|(_, it)| matches!(it.lack, Some(Lack::Budget(_))));
        let subject = match refused {
            Some((_, refusal)) if refusal.is_out_of_turn => Subject::RequestInLine,
            Some(_) => Subject::Request,
            None => Subject::Close,
        };
        Shortage {
            subject,
            headroom: refused.map_or(0, |(request, _)| self.headroom.kept_from(request.priority)),
            live_by_tag: self.live_tags(),
            ..self.survey().shortage(size, is_over, self.budget.shown())
        }
    }

    fn live_tags(&self) -> Vec<(&'static str, u64)> {
        self.meter.live_by_tag().into_iter().filter(|&(_, bytes)| bytes != 0).collect()
    }
}
