//! Finding room among the fragments that a requester may use, whoever holds them.

use super::carve::Spot;
use super::node::{Holder, Node, State};
use super::{Claim, Cursor, Ranges, Store, Watch, Work};
use crate::timeline::{Point, Progress, Reach};
use crate::tuning::{CANDIDATES, GLANCE, LARGE, RUN};

/// A size that is a multiple of the granule, and an alignment that is a power of two.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub size: u64,
    pub alignment: u64,
}

impl Want {
    /// Its address in the range from `start` to `end`, if it fits.
    #[inline]
    pub fn within(self, start: u64, end: u64) -> Option<u64> {
        let address = start.checked_add(self.alignment - 1)? & !(self.alignment - 1);
        (end.checked_sub(address)? >= self.size).then_some(address)
    }
}

#[derive(Debug)]
pub enum Search {
    Found(Claim),
    /// There is no room, or none that a capped search with no cursor finds.
    Missed,
    /// There is room, but a capped search has been all round the ring without freeing a node for it.
    /// Another search would start that again, and the two might take turns for ever.
    Starved,
    /// The work ran out.
    Paused(Cursor),
}

/// Neighbouring fragments that one requester may use.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub first: u32,
    pub last: u32,
    pub start: u64,
    pub end: u64,
    /// It ends where the committed pages do.
    is_top: bool,
}

impl Run {
    /// Less is better. The top run comes last, since it alone can grow to serve any size.
    #[inline(always)]
    pub fn rank(&self) -> (bool, u64, u64) {
        (self.is_top, self.end - self.start, self.start)
    }

    fn better(self, best: Option<Self>, want: Want) -> Option<Self> {
        let fits = want.within(self.start, self.end).is_some();
        if fits && best.is_none_or(|best| self.rank() < best.rank()) { Some(self) } else { best }
    }
}

impl<S: Store> Ranges<S> {
    /// Reserves a range whose frontier is within `reach`. A miss is certain, unless the work is
    /// capped and there is no cursor to sweep from.
    pub fn take<P: Progress>(
        &mut self,
        want: Want,
        reach: &Reach<'_, P>,
        sweep: Option<Cursor>,
        work: &mut Work,
    ) -> Search {
        // An allowance of its own, so that a search which takes all the work cannot starve it.
        let mut merges = *work;
        loop {
            let found = match work.is_capped() {
                true => self.find_capped(want, reach, sweep, work),
                false => Ok(self.find(want, reach)),
            };
            let spot = match found {
                Ok(Some(spot)) => spot,
                Ok(None) => return Search::Missed,
                Err(cursor) => return Search::Paused(cursor),
            };
            if let Some(claim) = self.claim(spot, want.size) {
                return Search::Found(claim);
            }
            let keep = self.start(spot.node)..spot.address + want.size;
            match self.free_a_node(keep, reach.progress, &mut merges) {
                Some(true) => {}
                Some(false) if merges.is_capped() => return Search::Starved,
                Some(false) => return Search::Missed,
                None => return Search::Paused(sweep.unwrap_or(Cursor::START)),
            }
        }
    }

    pub(super) fn find<P: Progress>(&mut self, want: Want, reach: &Reach<'_, P>) -> Option<Spot> {
        self.harvest(reach.progress);
        self.glance(want, reach, true).or_else(|| self.search_exactly(want, reach))
    }

    /// The requester's own holder, if it is a queue that takes only what it is ordered after.
    fn holder_of<P: Progress>(&self, reach: &Reach<'_, P>) -> Holder {
        let watch = reach.ordered_queue().and_then(|queue| self.watch(queue));
        watch.map(|watch| watch.holder).filter(|it| it.is_queue()).unwrap_or(Holder::NOBODY)
    }

    /// A point of a pending fragment that is out of reach.
    #[inline(always)]
    fn blocker<P: Progress>(&self, index: u32, reach: &Reach<'_, P>) -> Option<Point> {
        // The watched point is the likeliest, and the node has it.
        let watched = self.node(index).point();
        if !reach.covers(watched) {
            return Some(watched);
        }
        (self.node(index).state == State::Wide).then(|| self.other_blocker(index, reach))?
    }

    #[inline(never)]
    fn other_blocker<P: Progress>(&self, index: u32, reach: &Reach<'_, P>) -> Option<Point> {
        let watched = self.node(index).timeline;
        let beyond = |point: &Point| point.timeline() != watched && !reach.covers(*point);
        self.store.death(index, |death| death.points().iter().copied().find(beyond))
    }

    #[inline(always)]
    pub(super) fn is_usable<P: Progress>(&self, index: u32, reach: &Reach<'_, P>) -> bool {
        let node = self.node(index);
        node.is_fragment() && (node.is_idle() || self.blocker(index, reach).is_none())
    }

    /// Whether `test` holds of every node that has some of the `size` bytes at `spot`.
    #[inline(always)]
    pub(super) fn all_in(&self, spot: Spot, size: u64, test: impl Fn(u32, &Node) -> bool) -> bool {
        let mut at = spot.node;
        while test(at, self.node(at)) {
            at = self.node(at).next;
            if self.start(at) >= spot.address + size {
                return true;
            }
        }
        false
    }

    /// Promise 2.
    pub(super) fn may_take<P: Progress>(
        &self,
        spot: Spot,
        size: u64,
        reach: &Reach<'_, P>,
    ) -> bool {
        self.all_in(spot, size, |index, _| self.is_usable(index, reach))
    }

    #[inline(always)]
    pub(super) fn run(&self, first: u32, last: u32) -> Run {
        let after = self.node(self.node(last).next);
        let is_top = after.state == State::Hole && self.node(after.next).state == State::Edge;
        Run { first, last, start: self.start(first), end: after.start, is_top }
    }

    #[inline(always)]
    pub(super) fn extent(&self, first: u32) -> Run {
        self.run(first, self.node(first).other_end)
    }

    /// The usable fragments on either side of one, as far as [`extend`](Self::extend) goes.
    #[inline]
    pub(super) fn run_around<P: Progress>(
        &self,
        index: u32,
        reach: &Reach<'_, P>,
        trusted: Holder,
        steps: usize,
    ) -> Run {
        self.run(
            self.extend::<false, P>(index, reach, trusted, steps),
            self.extend::<true, P>(index, reach, trusted, steps),
        )
    }

    /// A fragment that is not usable moves to the list of what holds it back, where the requester's
    /// next search does not meet it.
    pub(super) fn is_usable_or_rewatch<P: Progress>(
        &mut self,
        index: u32,
        reach: &Reach<'_, P>,
    ) -> bool {
        let Some(point) = self.blocker(index, reach) else { return true };
        if point.timeline() != self.node(index).timeline {
            self.rewatch(index, point);
        }
        false
    }

    /// Where a request goes in a run, if it fits.
    pub(super) fn place(&self, run: Run, want: Want) -> Option<Spot> {
        let mut spot = Spot { node: run.first, address: want.within(run.start, run.end)? };
        let [below, above] = [self.node(run.first).prev, self.node(run.last).next];
        if self.by_age && self.node(above).is_older(self.node(below)) {
            spot = Spot { node: run.last, address: (run.end - want.size) & !(want.alignment - 1) };
        }
        while self.start(spot.node) > spot.address {
            spot.node = self.node(spot.node).prev;
        }
        while self.end(spot.node) <= spot.address {
            spot.node = self.node(spot.node).next;
        }
        Some(spot)
    }

    /// The furthest node in one direction to which everything from `index` is usable, `steps` away at
    /// most. An extent of `trusted` is passed in one step, unchecked.
    #[inline]
    pub(super) fn extend<const UP: bool, P: Progress>(
        &self,
        mut index: u32,
        reach: &Reach<'_, P>,
        trusted: Holder,
        steps: usize,
    ) -> u32 {
        for _ in 0..steps {
            let further = if UP { self.node(index).next } else { self.node(index).prev };
            let node = self.node(further);
            if node.holder == trusted && trusted.is_queue() && !self.goes_on(further, index) {
                index = node.other_end;
            } else if self.is_usable(further, reach) {
                index = further;
            } else {
                break;
            }
        }
        index
    }

    /// The best of the runs at a few extents of each holder. It takes bounded time, and may miss.
    pub(super) fn glance<P: Progress>(
        &self,
        want: Want,
        reach: &Reach<'_, P>,
        within_extents: bool,
    ) -> Option<Spot> {
        let (own, mut best) = (self.holder_of(reach), None::<Run>);
        let padded = want.size + want.alignment.saturating_sub(self.granule);
        let absorbed = if within_extents { Holder::ABSORBED } else { Holder::NOBODY };
        for size in [want.size, padded].into_iter().take(1 + usize::from(padded != want.size)) {
            for holder in [own, Holder::IDLE, absorbed] {
                self.weigh((holder, size), want, (reach, own), &mut best);
            }
            if best.is_some() && reach.ordered_queue().is_some_and(|queue| self.resident.is(queue))
            {
                continue;
            }
            self.weigh((Holder::LIMBO, size), want, (reach, own), &mut best);
            for watch in
                self.store.watches().iter().filter(|it| it.holder.is_queue() && it.holder != own)
            {
                // What has completed has just been harvested, so only order can bring the rest in reach.
                if reach.knows(watch.timeline) >= self.start(watch.sentinel) {
                    self.weigh((watch.holder, size), want, (reach, own), &mut best);
                }
            }
        }
        self.place(best?, want).filter(|&spot| self.may_take(spot, want.size, reach))
    }

    /// Improves `best` by the runs at the smallest extents of `holder` that have `size` bytes.
    #[inline]
    fn weigh<P: Progress>(
        &self,
        (holder, size): (Holder, u64),
        want: Want,
        (reach, own): (&Reach<'_, P>, Holder),
        best: &mut Option<Run>,
    ) {
        let (mut extents, mut fits) = (self.ascending(holder, size), 0);
        for seen in 1..=GLANCE {
            let Some(first) = extents.next() else { break };
            let last = if holder == Holder::ABSORBED { first } else { self.node(first).other_end };
            let room = self.end(last) - self.start(first);
            if best.is_some_and(|best| !best.is_top && room >= best.end - best.start) {
                break;
            }
            if room < size && seen == GLANCE / 2 {
                extents.skip_bin();
            }
            if room < size || holder != own && !self.is_usable(first, reach) {
                continue;
            }
            let run = self.run(
                self.extend::<false, P>(first, reach, own, RUN),
                self.extend::<true, P>(if holder == own { last } else { first }, reach, own, RUN),
            );
            *best = run.better(*best, want);
            fits += usize::from(run.end - run.start >= size && !run.is_top);
            if fits == if want.size < LARGE { 1 } else { CANDIDATES } {
                break;
            }
        }
    }

    /// The best of all the runs (promise 5). A queue adopts each run that it passes, so that its next
    /// requests find them in its own bins. It takes time for the fragments that are within reach on
    /// the timeline that watches them, and none for the rest.
    pub(super) fn search_exactly<P: Progress>(
        &mut self,
        want: Want,
        reach: &Reach<'_, P>,
    ) -> Option<Spot> {
        if let Some(queue) = reach.ordered_queue() {
            self.watch_for(queue);
        }
        let (own, mut best) = (self.holder_of(reach), None);
        let (is_sole, mut visited) = (own.is_queue() && own == self.sole, 0);
        for at in 0..if is_sole { 0 } else { self.store.watches().len() } {
            let Some(&Watch { timeline, sentinel, .. }) = self.store.watches().get(at) else {
                continue;
            };
            let epoch = reach.on(timeline);
            if let Some(watch) = self.store.watches_mut().get_mut(at).filter(|_| own.is_queue()) {
                watch.adopted = reach.known.epoch(timeline);
            }
            let mut next = self.first_due(sentinel, epoch);
            while let Some(index) = next {
                next = self.due(self.later(index), sentinel, epoch);
                visited += 1;
                if self.is_usable_or_rewatch(index, reach) {
                    let run = self.run_from(index, reach, own);
                    best = run.map_or(best, |run| run.better(best, want));
                }
            }
        }
        if let Some(queue) = reach.ordered_queue().filter(|_| own.is_queue()) {
            self.resident.replace(queue, visited);
        }
        // What is left are the runs of one idle fragment, and the extents of a sole holder.
        for holder in [if is_sole { own } else { Holder::NOBODY }, Holder::IDLE, Holder::ABSORBED] {
            let fit = self.ascending(holder, want.size).find_map(|first| {
                let last = if holder == own { self.node(first).other_end } else { first };
                self.run(first, last).better(None, want)
            });
            best = best.or(fit);
        }
        self.place(best?, want).filter(|&spot| self.may_take(spot, want.size, reach))
    }

    /// The run of a usable fragment, if that is the first pending one in it. `own` adopts it.
    fn run_from<P: Progress>(
        &mut self,
        index: u32,
        reach: &Reach<'_, P>,
        own: Holder,
    ) -> Option<Run> {
        let prev = self.node(index).prev;
        let first = if self.node(prev).is_idle() { prev } else { index };
        if self.is_usable(self.node(first).prev, reach) {
            return None;
        }
        let last = self.extend::<true, P>(index, reach, Holder::NOBODY, usize::MAX);
        let node = self.node(first);
        let is_held =
            node.holder == own && !self.goes_on(first, node.prev) && node.other_end == last;
        if own.is_queue() && !is_held {
            self.adopt(first, last, own);
        }
        Some(self.run(first, last))
    }
}
