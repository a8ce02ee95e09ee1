//! Holds the answer to a request against the order in which a pool has to try things: memory that
//! the requester dominates or that has completed, growth, a wait on the device, moving pages, and only
//! then sleep.

use fencepool::{DeviceWait, Footprint};

use crate::op::{Ask, Setup, Shape};
use crate::oracle::{Need, Oracle, Outlook};

/// How a request ended, or stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// It got memory.
    Served {
        /// Whether the pool committed some for it.
        grew: bool,
        /// Whether it has to wait on the device.
        waits: bool,
    },
    /// One try found no room.
    Refused,
    /// It sleeps, or would have but for its deadline.
    Asleep,
    /// It waits only for pending memory, and failed for want of that.
    NothingPending,
    /// It failed, for want of room beside quarantined memory.
    Quarantined,
}

/// A queue waits on the device unless it is told not to, and a blocking call has no cap.
pub fn on_a_queue(ask: Ask) -> Ask {
    Ask { device_wait: ask.device_wait.or(Some(DeviceWait::AfterGrowth)), work: None, ..ask }
}

/// What `ask` needs of a setup's pool.
pub fn need(setup: Setup, oracle: &Oracle, ask: Ask, footprint: Footprint) -> Need {
    let (Footprint { size, alignment, commit, .. }, member) = (footprint, setup.member(ask));
    let driver = if setup.driver_limits { setup.room() } else { u64::MAX };
    let (page, most_slabs) = match (setup.shape, member) {
        (Shape::Pages | Shape::Shards, Some(_)) | (Shape::Set, Some(1)) => {
            (Some(setup.page()), None)
        }
        (Shape::Fixed | Shape::Set, Some(_)) => (None, Some((1, true))),
        (Shape::FewSlabs, _) => (None, Some((3, false))),
        _ => (None, None),
    };
    let limit = oracle.budget.unwrap_or(u64::MAX).min(driver);
    Need { member, size, alignment, commit, page, limit, most_slabs }
}

/// Why the answer is wrong, if it is. The request's `device_wait` has been made explicit.
/// `is_first` is false for a request that others stand ahead of in a fair pool.
pub fn fault(
    shape: Shape,
    (ask, is_first): (Ask, bool),
    outlook: Outlook,
    answer: Answer,
) -> Option<&'static str> {
    let Outlook { ready, waitable, soon, .. } = outlook;
    let has_shards = shape == Shape::Shards;
    // Pages move only within a shard.
    let moves = shape == Shape::Pages && ask.growth && !ask.dedicated;
    let can_move = moves && (outlook.can_move || ask.allows_wait() && outlook.can_move_waiting);
    let can_grow = ask.growth && outlook.can_grow;
    let waits_first = ask.device_wait == Some(DeviceWait::BeforeGrowth);
    // A queue tries all that its own shard offers before it looks in another, and a request whose
    // work is capped looks at less.
    let looks_everywhere = !has_shards && ask.work.is_none();
    let faults: &[(bool, _)] = match answer {
        Answer::Served { grew, waits } if looks_everywhere => &[
            (grew && ready.is_some(), "the pool grew, and had room"),
            (grew && waits_first && waitable.is_some(), "the pool grew, ahead of a wait"),
            (waits && ready.is_some(), "it has to wait, and there was room"),
            (waits && !waits_first && can_grow, "it has to wait, and the pool could grow"),
        ],
        Answer::Served { .. } => &[],
        Answer::Quarantined => &[(outlook.fits_in_the_end, "promise 7: it fits beside quarantine")],
        Answer::Asleep if ask.pending_only && outlook.is_settled => {
            &[(true, "it waits only for pending memory, and there is none")]
        }
        _ if !is_first => &[],
        _ if ask.work.is_some() => &[(ready.is_some() && !has_shards, "promise 5: there is room")],
        Answer::NothingPending => &[
            (soon.is_some(), "promise 5: pending memory could serve it"),
            (ask.growth && outlook.can_grow_soon, "promise 5: pending memory could make room"),
        ],
        Answer::Refused | Answer::Asleep => &[
            (ready.is_some(), "promise 5: there is room"),
            (can_grow, "promise 5: the pool can grow"),
            (ask.allows_wait() && waitable.is_some(), "promise 5: a wait could serve it"),
            (can_move, "promise 5: moving pages could serve it"),
            (outlook.is_hopeless, "promise 7: it can never fit, yet waits"),
        ],
    };
    faults.iter().find(|(is_so, _)| *is_so).map(|&(_, reason)| reason)
}
