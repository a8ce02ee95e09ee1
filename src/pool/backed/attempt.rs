//! One try at a request, in the order that costs least: memory that the requester dominates or that
//! has completed, growth, growth after giving back idle pages, and a wait on the device.

use std::cell::Cell;

use super::blocking::Turn;
use super::group::Route;
use super::growth::Growth;
use super::ledger::Lack;
use super::part::Shape;
use super::{Core, Part};
use crate::pool::{Lookup, classify};
use crate::range::{Claim, Cursor, Pending, Search};
use crate::sync::shim::Ordering::Relaxed;
use crate::timeline::{Frontier, Progress, Table, Timeline};
use crate::{DeviceWait, Error, ErrorKind, Outcome, Request, Reservation, Result, Resume};

/// Who is asking.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    /// The frontier that it is ordered after.
    pub known: &'a Frontier,
    /// The queue that it is, if any. A queue is ordered after all of its own timeline, and must not
    /// be given a wait that could deadlock.
    pub queue: Option<Timeline>,
    pub lane: u32,
}

impl Requester<'_> {
    fn safe(&self, timeline: Timeline) -> u64 {
        let own = self.queue == Some(timeline);
        Table.reach(timeline, if own { u64::MAX } else { self.known.epoch(timeline) })
    }

    fn waitable(&self, timeline: Timeline) -> u64 {
        let limit = match self.queue {
            Some(_) => Table::slot(timeline).map_or(0, |slot| slot.waitable.load(Relaxed)),
            None => u64::MAX,
        };
        Table.reach(timeline, limit).max(self.safe(timeline))
    }
}

pub struct Answer<'pool> {
    pub outcome: Outcome<Reservation<'pool>>,
    /// The other blocks of a request for several.
    pub more: Vec<Reservation<'pool>>,
    /// After a refusal: whether any memory that could help is on its way.
    pub pending: bool,
}

/// How a try ends early.
enum Stop<'pool> {
    Found(&'pool Part, Claim),
    Paused(Cursor),
    Failed(Error),
}

impl From<Error> for Stop<'_> {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct Attempt<'pool, 'a> {
    core: &'pool Core,
    route: Route<'pool>,
    request: &'a Request,
    who: Requester<'a>,
    count: u32,
    more: Vec<Claim>,
    /// Points whose completion the last look did not see.
    pending: Vec<Pending>,
}

impl Core {
    /// Tries once for `count` ranges. More than one have to come from a fixed pool.
    pub fn attempt(
        &self,
        request: &Request,
        count: u64,
        who: Requester<'_>,
        turn: &Turn,
    ) -> Result<Answer<'_>> {
        self.check_open()?;
        let mut answer = Answer { outcome: Outcome::Exhausted, more: Vec::new(), pending: true };
        let Some(route) = self.route(request, who.lane)? else {
            return Ok(Answer { outcome: Outcome::Fresh(Reservation::empty()), ..answer });
        };
        let count = check_count(route, count)?;
        if self.line.admits(turn) {
            let (more, pending) = (Vec::new(), Vec::new());
            let mut attempt = Attempt { core: self, route, request, who, count, more, pending };
            answer.outcome = match attempt.run() {
                Ok(Some(Lack::Budget(_))) => Outcome::OverBudget,
                Ok(_) => Outcome::Exhausted,
                Err(Stop::Paused(cursor)) => Outcome::CallAgain(Resume(cursor)),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Found(part, claim)) => {
                    let wrap = |mut claim: Claim| {
                        Table.prune(&mut claim.birth);
                        self.trace(|trace| trace.alloc(part, &claim, request.size, who));
                        // SAFETY: the part has just handed out the claim.
                        unsafe {
                            Reservation::new(part.source(claim.index), claim, route.want.size)
                        }
                    };
                    let outcome = |claim| classify(claim, &|timeline| who.safe(timeline), wrap);
                    let more =
                        attempt.more.into_iter().map(|claim| self.outcomes.count(outcome(claim)));
                    answer.more.extend(more.filter_map(Outcome::granted));
                    outcome(claim)
                }
            };
            answer.pending = !attempt.pending.is_empty();
        }
        Ok(Answer { outcome: self.outcomes.count(answer.outcome), ..answer })
    }

    /// Has the notification signalled when any of these points completes or fails.
    pub(super) fn arm(&self, pending: &[Pending]) {
        for Pending { next, .. } in pending {
            let Some(slot) = Table::slot(next.timeline()) else { continue };
            slot.watch(next.epoch(), &self.notification);
            if let Some(driver) = slot.driver() {
                driver.arm(next.epoch(), &self.tally);
            }
        }
    }
}

fn check_count(route: Route<'_>, count: u64) -> Result<u32> {
    match &route.part.shape {
        _ if count == 1 => Ok(1),
        Shape::Blocks(blocks) if count <= blocks.fixed.capacity().into() => Ok(count as u32),
        Shape::Blocks(blocks) => Err(Error::too_large(
            count.saturating_mul(blocks.stride),
            &"the fixed pool",
            blocks.bytes(),
        )),
        Shape::Heap(_) => Err(Error::fixed(
            ErrorKind::Unsupported,
            "only a fixed pool serves several blocks at once",
        )),
    }
}

impl<'pool> Attempt<'pool, '_> {
    /// Returns only to refuse, with what kept the pool from growing.
    fn run(&mut self) -> Result<Option<Lack>, Stop<'pool>> {
        let (part, who) = (self.route.part, self.who);
        let (safe, waitable) = (|timeline| who.safe(timeline), |timeline| who.waitable(timeline));
        self.look(part, &safe, None, false)?;
        if self.poll() {
            self.look(part, &safe, None, false)?;
        }
        if self.request.device_wait == Some(DeviceWait::BeforeGrowth) {
            self.look(part, &waitable, None, false)?;
        }
        let stocking = part.stocking();
        if stocking.is_some() || !self.request.growth {
            self.look_everywhere(&safe, false)?;
        }
        // Blocks that a growth or a trim has in hand are no reason to refuse (promise 5).
        let is_stocked = stocking.is_some() && stocking == part.stocking();
        let lack = if self.request.growth && !is_stocked { self.grow(&safe)? } else { None };
        let capped = self.request.work.is_capped();
        if self.request.allows_wait() {
            for sibling in self.siblings() {
                self.look(sibling, &waitable, Some(Cursor::START).filter(|_| !capped), false)?;
            }
        }
        if !capped {
            self.check_quarantine()?;
        }
        self.core.arm(&self.pending);
        Ok(lack)
    }

    fn grow(&mut self, safe: &impl Fn(Timeline) -> u64) -> Result<Option<Lack>, Stop<'pool>> {
        let (core, route) = (self.core, self.route);
        let mut ledger = core.ledger.0.lock();
        core.check_open()?;
        if route.part.dedicated {
            route.part.settle(&mut Vec::new());
            core.shrink(&mut ledger, route.part, 0, &(0..0))?;
        }
        let mut surveyed = false;
        loop {
            // Another thread may have grown the pool while this one waited for the ledger.
            self.look(route.part, safe, None, false)?;
            let (lack, window) = match core.grow(&mut ledger, route, safe)? {
                Growth::Grew(Some(claim)) => return Err(Stop::Found(route.part, claim)),
                Growth::Grew(None) => continue,
                Growth::Full => return self.look_everywhere(safe, false).map(|()| None),
                Growth::Blocked(lack, window) => (lack, window),
            };
            // The plan that is refused must be younger than the list of what to wake for.
            if !std::mem::replace(&mut surveyed, true) {
                self.look_everywhere(safe, true)?;
            } else if !core.make_room(
                &mut ledger,
                route,
                (lack, &window),
                self.pending.is_empty(),
            )? {
                return Ok(Some(lack));
            }
        }
    }

    /// The parts whose memory could serve the request as it is: its own first.
    fn siblings(&self) -> impl Iterator<Item = &'pool Part> + use<'pool> {
        let Route { group, part, .. } = self.route;
        let others = group.parts.iter().filter(move |other| !std::ptr::eq(*other, part));
        [part].into_iter().chain(others).filter(move |other| !other.dedicated && !part.dedicated)
    }

    fn look(
        &mut self,
        part: &'pool Part,
        reach: &impl Fn(Timeline) -> u64,
        thorough: Option<Cursor>,
        note_pending: bool,
    ) -> Result<(), Stop<'pool>> {
        if part.dedicated {
            return Ok(());
        }
        // A search asks after the same few timelines for every range that it weighs. One that notes
        // what is pending has to see progress that is newer than its notes, and so asks afresh.
        let seen = [const { Cell::new((Timeline::NONE, 0)) }; 16];
        let reach = &|timeline: Timeline| {
            let entry = &seen[timeline.0 as usize % seen.len()];
            if note_pending || entry.get().0 != timeline {
                entry.set((timeline, reach(timeline)));
            }
            entry.get().1
        };
        let lookup = Lookup { want: self.route.want, reach, thorough, work: self.request.work };
        let note: &mut dyn FnMut(Pending) = &mut |each| self.pending.push(each);
        match part.take(lookup, (self.count, &mut self.more), Some(note).filter(|_| note_pending)) {
            Search::Found(claim) => Err(Stop::Found(part, claim)),
            Search::Paused(cursor) => {
                Err(Stop::Paused(thorough.map_or(self.request.resume, |_| cursor)))
            }
            Search::Missed | Search::Starved => Ok(()),
        }
    }

    /// Searches so that nothing is overlooked, and notes what is pending: in every part, if what
    /// they give back could help.
    fn look_everywhere(
        &mut self,
        safe: &impl Fn(Timeline) -> u64,
        all: bool,
    ) -> Result<(), Stop<'pool>> {
        for (at, sibling) in self.siblings().enumerate() {
            // There is one cursor, so under a cap only the request's own shard is swept.
            let thorough = at == 0 || !self.request.work.is_capped();
            self.look(sibling, safe, thorough.then_some(self.request.resume), true)?;
        }
        for part in self.core.parts().filter(|_| all) {
            if !self.siblings().any(|sibling| std::ptr::eq(sibling, part)) {
                part.settle(&mut self.pending);
            }
        }
        Ok(())
    }

    /// Asks the streams that hold memory back how far they are, and returns whether any has moved.
    /// One that holds enough in an open epoch gets an event, so that a later request can tell.
    fn poll(&mut self) -> bool {
        let mut pending = Vec::new();
        self.core.parts().for_each(|part| part.pending(&mut pending));
        let mut moved = false;
        for Pending { next, last, bytes } in pending {
            let timeline = next.timeline();
            if let Some(driver) = Table::driver(timeline) {
                let useful = bytes >= self.route.want.size && last > self.who.safe(timeline);
                if useful || self.route.part.dedicated {
                    driver.nudge(last, false, &self.core.tally);
                }
                driver.poll();
            }
            moved |= Table.is_complete(next);
        }
        moved
    }

    /// Promise 7: a request that cannot fit beside quarantined memory fails at once.
    fn check_quarantine(&self) -> Result<()> {
        let Route { group, part, want, commit } = self.route;
        let everywhere: u64 = self.core.parts().map(Part::quarantined).sum();
        if everywhere == 0 {
            return Ok(());
        }
        let budget = self.core.budget.load(Relaxed);
        let room_in = |part: &Part| {
            let elsewhere = everywhere.saturating_sub(part.quarantined());
            let growth = |pinned: u64, slabs| {
                let limit = budget.saturating_sub(elsewhere).min(group.policy.largest_pool);
                let bytes =
                    if slabs < group.policy.most { limit.saturating_sub(pinned) } else { 0 };
                match part.page {
                    Some(page) => bytes & !(page - 1),
                    None if bytes >= commit => bytes,
                    None => 0,
                }
            };
            match &part.shape {
                Shape::Heap(heap) => heap.with(&Table, |ranges| {
                    ranges.room_beside_quarantine(part.page, !part.dedicated, growth)
                }),
                Shape::Blocks(blocks) => {
                    blocks.bytes().saturating_sub(part.quarantined()).min(growth(0, 0))
                }
            }
        };
        let room = self.siblings().map(room_in).max().unwrap_or_else(|| room_in(part));
        match want.size * u64::from(self.count) {
            size if size > room => Err(Error::quarantined(size, room)),
            _ => Ok(()),
        }
    }
}
