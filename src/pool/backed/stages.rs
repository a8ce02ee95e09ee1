//! The slow path: one try at a request, as a list of stages in the order that costs least.

use std::ops::Range;

use super::allocator::{Effort, Growth, Pinned};
use super::backing::Denial;
use super::budget::{Lack, Ledger};
use super::route::Target;
use super::{Core, Lane, Shard, Standing};
use crate::pool::{Lookup, classify};
use crate::range::{Claim, Cursor, Pending, Search};
use crate::timeline::{Frontier, Progress, Reach, Table, Timeline};
use crate::tuning::GRANULE;
use crate::{DeviceWait, Error, Outcome, Request, Reservation, Result, Resume};

/// Who is asking.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    /// The frontier that it is ordered after.
    pub known: &'a Frontier,
    /// The queue that it is, if any.
    pub queue: Option<Timeline>,
    pub lane: Lane,
}

pub struct Answer<'pool> {
    pub outcome: Outcome<Reservation<'pool>>,
    /// The other blocks of a request for several.
    pub more: Vec<Reservation<'pool>>,
    /// Means something only if the outcome has no memory.
    pub refusal: Refusal,
}

/// Why a try gave nothing.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    /// What kept the pool from growing, if it could have.
    pub(super) lack: Option<Lack>,
    /// Whether any memory that could help is on its way.
    pub(super) is_pending: bool,
    /// The free bytes without which another try is hopeless, if that is known.
    pub(super) bytes: u64,
    /// The shard, by its address.
    pub(super) shard: usize,
    /// Any request to that shard which is no smaller would have been refused too.
    pub(super) is_general: bool,
    /// The line kept it from looking.
    pub(super) is_out_of_turn: bool,
}

impl Refusal {
    /// The memory was there but slipped away, or it was not the request's turn.
    pub const MOMENTARY: Self = Self {
        lack: None,
        is_pending: true,
        bytes: 0,
        shard: 0,
        is_general: false,
        is_out_of_turn: false,
    };

    /// Whether more free memory could have made a difference.
    pub(super) fn is_for_room(&self) -> bool {
        self.bytes != 0
    }
}

/// How a try ends before its last stage.
enum Stop<'pool> {
    Found(&'pool Shard, Claim),
    Paused(Cursor),
    Failed(Error),
}

impl From<Error> for Stop<'_> {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

type Stage<'pool> = Result<(), Stop<'pool>>;

struct Attempt<'pool, 'a> {
    core: &'pool Core,
    target: Target<'pool>,
    request: &'a Request,
    reach: Reach<'a, Table>,
    count: u32,
    more: Vec<Claim>,
    /// The allocator's [`stocking`](super::allocator::Allocator::stocking) before the first search.
    stocking: Option<u32>,
    /// Why the last growth was denied, and the addresses that it would have used.
    denial: Option<(Lack, Range<u64>)>,
    /// The points that memory which could help waits for. The list is older than the last search and
    /// the last plan, so arming it wakes the request for all that those did not see (promise 4).
    pending: Vec<Pending>,
}

impl Core {
    /// Tries once for `count` ranges. More than one have to come from a fixed pool.
    pub fn attempt(
        &self,
        request: &Request,
        count: u64,
        who: Requester<'_>,
        standing: Standing,
    ) -> Result<Answer<'_>> {
        self.check_open()?;
        let mut answer =
            Answer { outcome: Outcome::Exhausted, more: Vec::new(), refusal: Refusal::MOMENTARY };
        let Some(target) = self.routes.target(request, who.lane, self.budget.limit())? else {
            return Ok(Answer { outcome: Outcome::Fresh(Reservation::empty()), ..answer });
        };
        let allocator = target.shard.allocator();
        if count != 1 {
            allocator.check_count(count)?;
        }
        let bytes = target.want.size * count;
        self.check_share(request.priority, target.held + bytes)?;
        if !self.admits(request, standing) {
            answer.refusal.is_out_of_turn = true;
            return Ok(Answer { outcome: self.outcomes.count(answer.outcome), ..answer });
        }
        let _pass = match self.leave_headroom(request.priority, target.held, bytes)? {
            Ok(pass) => pass,
            Err(refusal) => {
                let outcome = self.outcomes.count(Outcome::OverBudget);
                return Ok(Answer { outcome, refusal, ..answer });
            }
        };
        let reach = Reach::new(who.known, &Table);
        let mut attempt = Attempt {
            core: self,
            target,
            request,
            reach: who.queue.map_or(reach, |queue| reach.of_queue(queue)),
            count: count as u32,
            more: Vec::new(),
            stocking: allocator.stocking(),
            denial: None,
            pending: Vec::new(),
        };
        answer.outcome = match attempt.run() {
            Ok(()) => {
                answer.refusal = attempt.refuse(standing);
                let is_over = matches!(answer.refusal.lack, Some(Lack::Budget(_)));
                if is_over { Outcome::OverBudget } else { Outcome::Exhausted }
            }
            Err(Stop::Paused(cursor)) => Outcome::CallAgain(Resume(cursor)),
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Found(shard, claim)) => {
                let wrap = |mut claim: Claim| {
                    Table.prune(&mut claim.birth);
                    if target.place.is_none() {
                        self.trace(|trace| trace.alloc(shard, &claim, request.size, who));
                        self.count(shard, claim.index, request, target.want.size);
                    }
                    // SAFETY: the shard has just handed out the claim.
                    unsafe { Reservation::new(shard.source(claim.index), claim, target.want.size) }
                };
                let outcome = |claim| classify(claim, &attempt.reach, wrap);
                let more = attempt.more.into_iter().map(|it| self.outcomes.count(outcome(it)));
                answer.more.extend(more.filter_map(Outcome::granted));
                outcome(claim)
            }
        };
        Ok(Answer { outcome: self.outcomes.count(answer.outcome), ..answer })
    }
}

impl<'pool> Attempt<'pool, '_> {
    /// Returns `Ok` only to refuse.
    fn run(&mut self) -> Stage<'pool> {
        self.reuse()?;
        self.reuse_what_has_completed()?;
        self.wait_rather_than_grow()?;
        self.grow()?;
        self.reuse_from_any_shard()?;
        self.grow_in_place_of_idle_memory()?;
        self.grow_in_place_of_other_pools()?;
        self.wait_on_the_device()?;
        if self.request.work.is_capped() {
            return Ok(());
        }
        self.move_pages()?;
        let unreported = self.core.unreported();
        self.close_every_epoch(&unreported)?;
        self.grow_after_a_trim()?;
        self.grow_another_shard()?;
        // Ahead of the count, so that a failure which that misses wakes the request.
        self.core.arm(&unreported);
        Ok(self.check_quarantine()?)
    }

    /// Memory that the requester is ordered after, or that is known to have completed.
    fn reuse(&mut self) -> Stage<'pool> {
        self.look(self.target.shard, self.reach, None)
    }

    /// Asks the streams that hold memory back how far they are. One that holds enough in an open
    /// epoch gets an event, so that a later request can tell.
    fn reuse_what_has_completed(&mut self) -> Stage<'pool> {
        let mut pending = Vec::new();
        self.core.shards().for_each(|shard| shard.allocator().pending(&mut pending, false));
        for &Pending { next, last, bytes } in &pending {
            if let Some(driver) = Table::driver(next.timeline()) {
                let is_useful =
                    bytes >= self.target.want.size && last > self.reach.on(next.timeline());
                if is_useful || self.target.is_dedicated {
                    driver.nudge(last, false, &self.core.tally);
                }
                driver.poll();
            }
        }
        if has_moved(&pending) { self.reuse() } else { Ok(()) }
    }

    fn wait_rather_than_grow(&mut self) -> Stage<'pool> {
        match self.request.device_wait {
            Some(DeviceWait::BeforeGrowth) => {
                self.look(self.target.shard, self.reach.waiting(), None)
            }
            _ => Ok(()),
        }
    }

    fn grow(&mut self) -> Stage<'pool> {
        self.with_ledger(|this, ledger| this.commit(ledger, this.reach, Effort::Usual))
    }

    fn reuse_from_any_shard(&mut self) -> Stage<'pool> {
        self.note_pending();
        for (at, sibling) in self.target.siblings().enumerate() {
            // There is one cursor, so under a cap only the request's own shard is swept.
            self.look(sibling, self.reach, Some(self.request.resume).filter(|_| at == 0))?;
        }
        Ok(())
    }

    fn grow_in_place_of_idle_memory(&mut self) -> Stage<'pool> {
        self.with_ledger(|this, ledger| {
            // Asking the driver again with nothing changed could map much, only to unmap it.
            if matches!(this.denial, Some((Lack::Driver(_), _))) {
                this.make_room(ledger)?;
            }
            this.commit_making_room(ledger, this.reach)
        })
    }

    /// The driver is out of memory, and the device's other pools may have some idle.
    fn grow_in_place_of_other_pools(&mut self) -> Stage<'pool> {
        let (Some((Lack::Driver(bytes), _)), backing) = (&self.denial, &self.target.shard.backing)
        else {
            return Ok(());
        };
        let others =
            backing.device.pools().into_iter().filter(|it| !std::ptr::eq(&**it, self.core));
        let kind = backing.memory.properties();
        match others.fold(0, |given, other| given + other.spare(kind, bytes.saturating_sub(given)))
        {
            0 => Ok(()),
            _ => self.with_ledger(|this, ledger| this.commit(ledger, this.reach, Effort::Usual)),
        }
    }

    fn wait_on_the_device(&mut self) -> Stage<'pool> {
        if !self.request.allows_wait() || self.pending.is_empty() {
            return Ok(());
        }
        let waiting = self.reach.waiting();
        self.target.siblings().try_for_each(|sibling| self.look(sibling, waiting, None))?;
        // Pending memory may lie beside a hole, so that fewer pages are needed.
        if self.target.shard.backing.page.is_none() {
            return Ok(());
        }
        let denial = self.denial.clone();
        self.with_ledger(|this, ledger| this.commit_making_room(ledger, waiting))?;
        self.denial = denial;
        Ok(())
    }

    /// What the budget or the driver, whichever denied it last, may still let it commit.
    fn room_to_grow(&self, ledger: &Ledger) -> Option<u64> {
        match self.denial.as_ref()?.0 {
            Lack::Budget(_) => Some(ledger.headroom()),
            Lack::Driver(_) => {
                let spare = self.target.shard.backing.spare_capacity(ledger);
                Some(spare.filter(|&room| room < self.target.commit).unwrap_or(0))
            }
            _ => None,
        }
    }

    /// Gathers free pages from wherever they lie: those that need no wait, or else any that it may
    /// wait for on the device.
    fn move_pages(&mut self) -> Stage<'pool> {
        if !matches!(self.denial, Some((Lack::Budget(_) | Lack::Driver(_), _))) {
            return Ok(());
        }
        let denial = self.denial.clone();
        let waiting = self.request.allows_wait().then(|| self.reach.waiting());
        self.with_ledger(|this, ledger| match (this.gather(ledger, this.reach)?, waiting) {
            (true, Some(waiting)) => this.gather(ledger, waiting).map(drop),
            _ => Ok(()),
        })?;
        self.denial = denial;
        Ok(())
    }

    /// Moves pages that are within `reach`, and grows beside them. Returns whether a longer reach
    /// is worth a try.
    fn gather(
        &mut self,
        ledger: &mut Ledger,
        reach: Reach<'_, Table>,
    ) -> Result<bool, Stop<'pool>> {
        let (shard, demand) = (self.target.shard, self.target.demand(Some(reach), Effort::Usual));
        // The driver may refuse what the budget had room for, so that more has to move.
        let mut tried = u64::MAX;
        while let Some(room) = self.room_to_grow(ledger).filter(|&room| room < tried) {
            tried = room;
            let room = room + self.spare_elsewhere(self.target.commit);
            match shard.allocator().make_way(&shard.backing, &demand, room) {
                // Only a commit tells whether the driver has what the budget allows.
                Ok(false) if matches!(self.denial, Some((Lack::Budget(_), _))) => {}
                Ok(false) => break,
                Ok(true) => self.core.notification.signal(),
                // It has hidden pages for a while, but another try would only do so again.
                Err(Denial::Lack(_)) => return Ok(false),
                Err(Denial::Failed(error)) => return Err(error.into()),
            }
            self.commit_making_room(ledger, reach)?;
            self.commit(ledger, reach, Effort::Thorough)?;
        }
        Ok(true)
    }

    /// The other shards' idle memory, which making room gives back. Each counts up to `enough`.
    fn spare_elsewhere(&self, enough: u64) -> u64 {
        let others = self.core.shards().filter(|&other| !std::ptr::eq(other, self.target.shard));
        others.map(|it| it.allocator().spare(&it.backing, &(0..0), enough)).sum()
    }

    /// Work in an open epoch may have finished long ago (promise 5).
    fn close_every_epoch(&mut self, unreported: &[Pending]) -> Stage<'pool> {
        let pending = [&self.pending[..], unreported].concat();
        self.core.poll_all(&pending);
        if !has_moved(&pending) {
            return Ok(());
        }
        self.reuse_from_any_shard()?;
        self.grow_in_place_of_idle_memory()
    }

    /// With every idle page given back, another place may take fewer new ones than the budget has
    /// left (promise 5). That is tried only if the bytes add up.
    fn grow_after_a_trim(&mut self) -> Stage<'pool> {
        let Target { shard, want, .. } = self.target;
        if self.denial.is_none() || shard.backing.page.is_none() {
            return Ok(());
        }
        self.with_ledger(|this, ledger| {
            let spare = this.spare_elsewhere(want.size);
            let waiting = this.request.allows_wait().then(|| this.reach.waiting());
            let usable = shard.allocator().within(waiting.as_ref().unwrap_or(&this.reach));
            if (spare + usable).saturating_add(ledger.headroom()) < want.size {
                return Ok(());
            }
            let before = ledger.committed;
            this.core.shards().try_for_each(|shard| shard.shrink(ledger, 0, &(0..0)))?;
            let is_settled =
                ledger.committed == before && matches!(this.denial, Some((Lack::Driver(_), _)));
            let mut reaches = [this.reach].into_iter().chain(waiting).filter(|_| !is_settled);
            reaches.try_for_each(|reach| this.commit(ledger, reach, Effort::Thorough))
        })
    }

    /// Another shard may have room in a page that it cannot give back, and so need fewer new ones.
    fn grow_another_shard(&mut self) -> Stage<'pool> {
        let (own, denial) = (self.target, self.denial.clone());
        if denial.is_none() || own.shard.backing.page.is_none() || own.place.is_some() {
            return Ok(());
        }
        for shard in own.siblings().skip(1) {
            if shard.allocator().free_and_quarantined().0 != 0 {
                (self.target.shard, self.denial) = (shard, denial.clone());
                self.with_ledger(|this, ledger| this.commit_making_room(ledger, this.reach))?;
                self.move_pages()?;
                self.grow_after_a_trim()?;
            }
        }
        (self.target, self.denial) = (own, denial);
        Ok(())
    }

    /// Promise 7: a request that cannot fit beside quarantined memory fails at once.
    fn check_quarantine(&self) -> Result<()> {
        let (Target { shard, want, .. }, mut everywhere) = (self.target, 0);
        let mut own = Pinned::default();
        for other in self.core.shards() {
            let pinned = other.allocator().pinned(&other.backing);
            everywhere += pinned.bytes;
            if other.backing.account == shard.backing.account {
                own = Pinned { bytes: own.bytes + pinned.bytes, slabs: own.slabs + pinned.slabs };
            }
        }
        if everywhere == 0 {
            return Ok(());
        }
        let (policy, demand) = (shard.backing.policy, self.target.demand(None, Effort::Usual));
        let in_policy = if own.slabs < policy.most { policy.largest_pool } else { 0 };
        let in_budget = self.core.budget.limit().saturating_sub(everywhere);
        let in_member = in_policy.min(shard.backing.memory.capacity());
        let growth = in_budget.min(in_member.saturating_sub(own.bytes));
        let rooms =
            self.target.siblings().map(|it| it.allocator().room(&it.backing, &demand, growth));
        match (want.size * u64::from(self.count), rooms.max().unwrap_or(0)) {
            (size, room) if size > room => Err(Error::quarantined(size, room)),
            _ => Ok(()),
        }
    }

    fn refuse(&self, standing: Standing) -> Refusal {
        // Those who sleep behind this request have to hear of failures anywhere in the pool.
        match standing.has_company && self.denial.is_none() {
            true => self.core.arm(&[&self.pending[..], &self.core.pending()].concat()),
            false => self.core.arm(&self.pending),
        }
        let Target { shard, want, .. } = self.target;
        let (shard, is_pending) = (std::ptr::from_ref(shard).addr(), !self.pending.is_empty());
        let is_easiest = self.request.growth && self.request.alignment <= GRANULE;
        // A growable buffer may lack no memory, and only wait for its own addresses.
        let is_placed = self.target.place.is_some();
        let lacks_memory = !is_placed || self.denial.is_some();
        Refusal {
            is_out_of_turn: false,
            lack: self.denial.as_ref().map(|(lack, _)| *lack),
            is_pending,
            bytes: if lacks_memory { want.size * u64::from(self.count) } else { 0 },
            shard,
            is_general: is_easiest && !is_pending && !is_placed,
        }
    }

    /// If growth was denied, what any shard gives back makes room.
    fn note_pending(&mut self) {
        let (files, pending) = (!self.request.work.is_capped(), &mut self.pending);
        pending.clear();
        let note = |shard: &Shard| shard.pending(pending, files);
        match self.denial {
            Some(_) => self.core.shards().for_each(note),
            None => self.target.siblings().for_each(note),
        }
    }

    fn look(
        &mut self,
        shard: &'pool Shard,
        reach: Reach<'_, Table>,
        sweep: Option<Cursor>,
    ) -> Stage<'pool> {
        let lookup = Lookup { want: self.target.want, reach, sweep, work: self.request.work };
        match shard.allocator().take(lookup, self.count, &mut self.more) {
            Search::Found(claim) => Err(Stop::Found(shard, claim)),
            Search::Paused(cursor) => {
                Err(Stop::Paused(sweep.map_or(self.request.resume, |_| cursor)))
            }
            Search::Missed | Search::Starved => Ok(()),
        }
    }

    /// Runs a stage that commits memory, unless the request or the allocator rules that out. Blocks
    /// that a growth or a trim has had in hand are no reason to refuse (promise 5).
    fn with_ledger(
        &mut self,
        stage: impl FnOnce(&mut Self, &mut Ledger) -> Stage<'pool>,
    ) -> Stage<'pool> {
        let is_stocked =
            self.stocking.is_some() && self.stocking == self.target.shard.allocator().stocking();
        if !self.request.growth || is_stocked {
            return Ok(());
        }
        let mut ledger = self.core.budget.ledger();
        self.core.check_open()?;
        stage(self, &mut ledger)
    }

    /// Grows the shard, or notes why it cannot.
    fn commit(
        &mut self,
        ledger: &mut Ledger,
        reach: Reach<'_, Table>,
        effort: Effort,
    ) -> Stage<'pool> {
        let effort = if self.request.work.is_capped() { Effort::Capped } else { effort };
        let (shard, demand) = (self.target.shard, self.target.demand(Some(reach), effort));
        self.denial = loop {
            // Another thread may have grown it while this one waited for the ledger.
            self.look(shard, reach, None)?;
            match shard.grow(ledger, &demand) {
                Growth::Grew(Some(claim)) => return Err(Stop::Found(shard, claim)),
                Growth::Grew(None) => {}
                Growth::Denied(Denial::Failed(error), _) => return Err(error.into()),
                Growth::Denied(Denial::Lack(lack), window) => break Some((lack, window)),
                Growth::Full => break None,
            }
        };
        Ok(())
    }

    fn commit_making_room(&mut self, ledger: &mut Ledger, reach: Reach<'_, Table>) -> Stage<'pool> {
        loop {
            let had_denial = self.denial.is_some();
            self.commit(ledger, reach, Effort::Usual)?;
            if self.denial.is_some() && !had_denial {
                // Until now, only the shard's own pending memory was of interest.
                self.note_pending();
            } else if !self.make_room(ledger)? {
                return Ok(());
            }
        }
    }

    /// Gives back idle memory if that ends the denial, and returns whether it gave any. What the
    /// driver lacks is only a guess, so it gets whatever there is.
    fn make_room(&self, ledger: &mut Ledger) -> Result<bool> {
        let Some((lack, window)) = &self.denial else { return Ok(false) };
        let (own, Lack::Budget(bytes) | Lack::Policy(bytes) | Lack::Driver(bytes)) =
            (self.target.shard, *lack);
        let helpers = || {
            let helps = |it: &&Shard| {
                !matches!(lack, Lack::Policy(_)) || it.backing.account == own.backing.account
            };
            let keep = |it| if std::ptr::eq(it, own) { window.clone() } else { 0..0 };
            self.core.shards().filter(helps).map(move |shard| (shard, keep(shard)))
        };
        let spare = helpers().map(|(it, keep)| it.allocator().spare(&it.backing, &keep, bytes));
        if !matches!(lack, Lack::Driver(_)) && spare.sum::<u64>() < bytes {
            return Ok(false);
        }
        let (before, goal) = (ledger.committed, ledger.committed.saturating_sub(bytes));
        helpers().try_for_each(|(shard, keep)| shard.shrink(ledger, goal, &keep))?;
        Ok(ledger.committed < before)
    }
}

fn has_moved(pending: &[Pending]) -> bool {
    pending.iter().any(|it| Table.is_complete(it.next) || Table.has_failed(it.next.timeline()))
}
