//! Equal blocks on lock-free stacks, one pair for each set of timelines that blocks wait for.
//!
//! A search looks at blocks where they lie, and pops only when it knows that it will gain one. So a
//! search that finds nothing hides nothing and wakes nobody. Each block records the earliest epochs
//! under it, which rules out a whole stack in one look.

mod block;
mod capped;
mod shelves;
#[cfg(all(test, feature = "std", not(loom)))]
mod tests;
mod wide;

use core::ops::{ControlFlow, Deref};

pub use block::Block;
use block::{Key, Watch};
use shelves::{Shelf, Shelves, stacks};
pub use wide::Epochs;
#[cfg(feature = "std")]
pub use wide::Points;
use wide::Wide;

use super::stats::Survey;
use crate::range::{Claim, Pending, Totals};
use crate::sync::TaggedStack;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, const_fn};
use crate::timeline::{Frontier, Point, Progress, Timeline};
use crate::{Error, Notification, Platform, Request, Result};

/// For the models.
#[cfg(loom)]
pub mod shelving {
    pub use super::block::{Block, Key};
    pub use super::shelves::Shelves;
    #[cfg(feature = "std")]
    pub use super::wide::Points;
}

pub struct Fixed<B> {
    blocks: B,
    shelves: Shelves,
    /// Some block has been released with more points than a watch.
    has_had_wide: AtomicBool,
}

/// Blocks that a search has popped, chained by their links.
#[derive(Debug)]
pub struct Taken(Option<u32>);

pub const fn check_count(count: u64) -> Result<(), &'static str> {
    match count != 0 && count < TaggedStack::CAPACITY as u64 {
        true => Ok(()),
        false => Err("a fixed pool has from 1 to 16,777,214 blocks"),
    }
}

/// Whether one block serves a request.
#[inline]
pub fn check_block(request: &Request, size: u64, alignment: u64) -> Result<()> {
    super::check_alignment(request.alignment)?;
    if request.alignment > alignment {
        return Err(Error::invalid("the alignment is above that of the pool's blocks"));
    }
    if request.size > size {
        return Err(Error::too_large(request.size, &"a block", size));
    }
    Ok(())
}

impl<W: Wide + 'static, B: Deref<Target = [Block<W>]>> Fixed<B> {
    /// The caller owns every block, until it calls [`stock`](Self::stock).
    pub fn new(blocks: B) -> Self {
        Self { blocks, shelves: Shelves::new(None), has_had_wide: AtomicBool::new(false) }
    }

    const_fn! {
        /// Every block is free, and lies on the next.
        pub fn stocked(blocks: B) -> Self {
            Self { blocks, shelves: Shelves::new(Some(0)), has_had_wide: AtomicBool::new(false) }
        }
    }

    pub fn capacity(&self) -> u32 {
        self.blocks.len() as u32
    }

    #[inline]
    fn block(&self, index: u32) -> Option<&Block<W>> {
        self.blocks.get(index as usize)
    }

    /// Frees every block as fresh memory.
    ///
    /// # Safety
    ///
    /// The caller owns them all.
    pub unsafe fn stock(&self) {
        for (index, block) in self.blocks.iter().enumerate().rev() {
            // SAFETY: the caller owns this block, with all the others.
            unsafe { block.take_death() };
            block.refresh();
            self.shelve(index as u32, block, Watch::IDLE);
        }
    }

    /// The caller then signals the notification.
    ///
    /// # Safety
    ///
    /// The caller holds the block's reservation, and gives it up.
    #[inline]
    pub unsafe fn release(&self, index: u32, death: Frontier) {
        let Some(block) = self.block(index) else { return };
        block.turn();
        let watch = match *death.points() {
            [] => Watch::IDLE,
            [only] => Watch([only, Point::NONE]),
            [first, second] => Watch([first, second]),
            [first, second, ..] => {
                // SAFETY: the caller owns the block.
                unsafe { block.put_more(death) };
                self.has_had_wide.store(true, Relaxed);
                Watch([first, second])
            }
        };
        self.shelve(index, block, watch);
    }

    /// The same at one point: the steady path.
    ///
    /// # Safety
    ///
    /// As for [`release`](Self::release).
    #[inline(always)]
    pub unsafe fn release_at(&self, index: u32, death: Point) {
        if let Some(block) = self.block(index) {
            block.turn();
            self.shelve(index, block, Watch([death, Point::NONE]));
        }
    }

    #[inline(always)]
    fn shelve(&self, index: u32, block: &Block<W>, watch: Watch) {
        block.set_watch(watch);
        self.push(&self.shelves.home(watch.key()).stacks[0], index, block, watch);
    }

    #[inline(always)]
    fn push(&self, stack: &TaggedStack, index: u32, block: &Block<W>, watch: Watch) {
        stack.push(index, &block.link, |below| {
            let below = below.and_then(|below| self.block(below));
            block.set_floor(watch, below.map_or([u64::MAX; 2], Block::floor));
        });
    }

    /// The steady path: the block last released on `known`'s timeline, if `known` covers it.
    /// Returns its index and its birth.
    #[inline(always)]
    pub fn take_own(&self, known: Point) -> Option<(u32, Point)> {
        let stack = &self.shelves.find(Key::new(known.timeline(), Timeline::NONE))?.stacks[0];
        let top = stack.top();
        let index = top.index()?;
        let block = self.block(index)?;
        let epoch = block.first_epoch();
        if epoch > known.epoch() || !stack.try_pop(top, &block.link) {
            return None;
        }
        block.turn();
        Some((index, known.timeline().at(epoch)))
    }

    /// The same, on any timeline of `requester` that has not failed (promise 7).
    #[inline(always)]
    pub fn take_known(
        &self,
        requester: &Frontier,
        progress: &impl Progress,
    ) -> Option<(u32, Point)> {
        if let Some(known) = requester.only() {
            return if progress.has_failed(known.timeline()) { None } else { self.take_own(known) };
        }
        for &known in requester.points() {
            if !progress.has_failed(known.timeline())
                && let Some(taken) = self.take_own(known)
            {
                return Some(taken);
            }
        }
        None
    }

    /// Pops `count` blocks that are within `reach`, or none.
    pub fn take<P: Platform>(
        &self,
        count: u32,
        reach: &impl Fn(Timeline) -> u64,
        notification: &Notification<P>,
    ) -> Option<Taken> {
        let mut moved = false;
        let taken = self.take_quietly(count, reach, &mut moved);
        if moved {
            // Another thread may have looked while a block was between two stacks.
            notification.signal();
        }
        taken
    }

    fn take_quietly(
        &self,
        count: u32,
        reach: &impl Fn(Timeline) -> u64,
        moved: &mut bool,
    ) -> Option<Taken> {
        if count > 1 && self.count(reach, count) < count {
            return None;
        }
        let mut taken = Taken(None);
        for _ in 0..count {
            let Some((index, block)) = self.pop(reach, moved) else {
                // Another thread was quicker. Partial holders could deadlock, so give all back.
                while let Some((index, block)) = self.next(&mut taken) {
                    self.shelve(index, block, block.watch());
                    *moved = true;
                }
                return None;
            };
            TaggedStack::chain(&block.link, taken.0.replace(index));
        }
        Some(taken)
    }

    fn next(&self, taken: &mut Taken) -> Option<(u32, &Block<W>)> {
        let index = taken.0?;
        let block = self.block(index)?;
        taken.0 = TaggedStack::below(&block.link);
        Some((index, block))
    }

    /// Reserves the next of the blocks that were taken. Its address is its offset in blocks.
    pub fn hand_out(&self, taken: &mut Taken, progress: &impl Progress) -> Option<Claim> {
        let (index, block) = self.next(taken)?;
        // SAFETY: `taken` owned the block, and has let go of it.
        let (mut birth, fresh) = (unsafe { block.take_death() }, block.is_fresh());
        progress.prune(&mut birth);
        block.turn();
        Some(Claim { index, address: index.into(), birth, fresh })
    }

    fn pop(&self, reach: &impl Fn(Timeline) -> u64, moved: &mut bool) -> Option<(u32, &Block<W>)> {
        [false, true].into_iter().find_map(|dig| {
            self.shelves.all().find_map(|shelf| {
                [1, 0].into_iter().find_map(|side| self.pop_from(shelf, side, dig, reach, moved))
            })
        })
    }

    fn pop_from(
        &self,
        shelf: &Shelf,
        side: usize,
        dig: bool,
        reach: &impl Fn(Timeline) -> u64,
        moved: &mut bool,
    ) -> Option<(u32, &Block<W>)> {
        let (stack, other) = (&shelf.stacks[side % 2], &shelf.stacks[(side + 1) % 2]);
        // How many blocks lie on top of one that is within reach.
        let mut cover = 0;
        loop {
            let top = stack.top();
            let index = top.index()?;
            let block = self.block(index)?;
            let watch = block.watch();
            let usable = watch.is_within(reach);
            if !usable && cover == 0 {
                if dig {
                    cover = self.depth(shelf, stack, reach)?;
                } else if stack.top() == top {
                    return None;
                }
            } else if stack.try_pop(top, &block.link) {
                if !usable {
                    cover -= 1;
                    self.push(other, index, block, watch);
                } else if let Some(blocker) = block.blocker(reach) {
                    self.shelve(index, block, Watch([blocker, watch.0[0]]));
                } else {
                    return Some((index, block));
                }
                *moved = true;
            }
        }
    }

    /// Visits the blocks of a stack from the top, each with its depth, its watch and the earliest
    /// points from there down. If the stack changes, it starts again at depth 0.
    fn walk<R>(
        &self,
        shelf: &Shelf,
        stack: &TaggedStack,
        mut visit: impl FnMut(u32, &Block<W>, Watch, Watch) -> ControlFlow<Option<R>>,
    ) -> Option<R> {
        let mut top = stack.top();
        let (mut at, mut depth) = (top.index(), 0);
        while let Some(block) = at.and_then(|index| self.block(index)) {
            let (watch, floor) = (block.watch(), shelf.key().at(block.floor()));
            let (below, now) = (TaggedStack::below(&block.link), stack.top());
            if now != top {
                (top, at, depth) = (now, now.index(), 0);
            } else if let ControlFlow::Break(found) = visit(depth, block, watch, floor) {
                return found;
            } else {
                (at, depth) = (below, depth + 1);
            }
        }
        None
    }

    fn depth(
        &self,
        shelf: &Shelf,
        stack: &TaggedStack,
        reach: &impl Fn(Timeline) -> u64,
    ) -> Option<u32> {
        self.walk(shelf, stack, |depth, _, watch, floor| match watch.is_within(reach) {
            true => ControlFlow::Break(Some(depth)),
            false if floor.is_within(reach) => ControlFlow::Continue(()),
            false => ControlFlow::Break(None),
        })
    }

    /// The free blocks within `reach`, counted up to `enough`.
    pub fn count(&self, reach: &impl Fn(Timeline) -> u64, enough: u32) -> u32 {
        stacks(self.shelves.all()).fold(0, |before, (shelf, stack)| {
            let mut total = before;
            self.walk::<()>(shelf, stack, |depth, _, watch, floor| {
                total = if depth == 0 { before } else { total };
                if total >= enough || !floor.is_within(reach) {
                    return ControlFlow::Break(None);
                }
                total += u32::from(watch.is_within(reach));
                ControlFlow::Continue(())
            });
            total
        })
    }

    /// Files anew the blocks whose two watched points have completed: under a third, or as idle.
    pub fn sift<P: Platform>(&self, progress: &impl Progress, notification: &Notification<P>) {
        let (completed, mut moved) = (|timeline| progress.completed(timeline), false);
        for shelf in self.shelves.waiting().filter(|shelf| !shelf.has_one_timeline()) {
            for side in [0, 1] {
                while let Some((index, block)) =
                    self.pop_from(shelf, side, true, &completed, &mut moved)
                {
                    // SAFETY: this thread popped the block.
                    unsafe { block.take_death() };
                    self.shelve(index, block, Watch::IDLE);
                    moved = true;
                }
            }
        }
        if moved {
            // Another thread may have looked while a block was between two stacks.
            notification.signal();
        }
    }

    /// Reports what free blocks wait for. A caller that does this, then searches, and then arms
    /// these points, is woken for everything that its search did not see. `sifts` says that it calls
    /// [`sift`](Self::sift) before each try.
    pub fn pending(&self, progress: &impl Progress, sifts: bool, mut visit: impl FnMut(Pending)) {
        for (shelf, stack) in stacks(self.shelves.waiting()) {
            self.walk::<()>(shelf, stack, |_, block, watch, floor| {
                if block.is_lost(progress) {
                    return ControlFlow::Continue(());
                }
                let under_way = |point: &Point| !progress.is_complete(*point);
                let all = floor.key() != Key::IDLE && floor.points().all(|point| under_way(&point));
                for next in if all { floor } else { watch }.points().filter(under_way) {
                    visit(Pending { next, last: u64::MAX, bytes: u64::MAX });
                }
                // It may wait for a third timeline. Arming a point that has completed brings another
                // try at once, and that sifts it.
                if sifts && watch.points().filter(|&at| progress.is_complete(at)).count() == 2 {
                    visit(Pending { next: watch.0[0], last: 0, bytes: 0 });
                }
                if all { ControlFlow::Break(None) } else { ControlFlow::Continue(()) }
            });
        }
    }

    /// Whether a block on this waiting shelf may wait for a timeline that its watch leaves out.
    fn may_hide(&self, shelf: &Shelf) -> bool {
        self.has_had_wide.load(Relaxed) && !shelf.has_one_timeline()
    }

    /// The last point on each timeline that a wide block still waits for, unless that block is lost.
    /// It reads each block that waits for two timelines or more.
    #[cfg(feature = "std")]
    pub fn wide_points(&self, progress: &impl Progress) -> Frontier {
        let mut points = Frontier::new();
        for (shelf, stack) in stacks(self.shelves.waiting().filter(|shelf| self.may_hide(shelf))) {
            self.walk::<()>(shelf, stack, |_, block, _, _| {
                if !block.is_lost(progress) {
                    block.find_wide(|&point| (points.insert(point), false).1);
                }
                ControlFlow::Continue(())
            });
        }
        progress.prune(&mut points);
        points
    }

    /// The blocks that failed timelines may still touch. A request is refused for good on this
    /// count, so it must never be too high.
    pub fn quarantined(&self, progress: &impl Progress) -> u32 {
        let healthy = |key: Key| {
            key != Key::IDLE
                && key.at([0; 2]).points().all(|at| !progress.has_failed(at.timeline()))
        };
        let is_suspect = |shelf: &&Shelf| self.may_hide(shelf) || !healthy(shelf.key());
        let suspect = || stacks(self.shelves.waiting().filter(is_suspect));
        loop {
            let (mut total, mut pops) = (0, 0);
            for (shelf, stack) in suspect() {
                let before = total;
                pops += stack.top().pops();
                self.walk::<()>(shelf, stack, |depth, block, _, _| {
                    total = if depth == 0 { before } else { total };
                    total += u32::from(block.is_lost(progress));
                    ControlFlow::Continue(())
                });
            }
            // After a pop, a block may have been counted again on the stack that it moved to.
            if total == 0 || pops == suspect().map(|(_, stack)| stack.top().pops()).sum() {
                return total;
            }
        }
    }

    /// Takes time in proportion to the blocks: the steady path keeps no shared count.
    pub fn survey(
        &self,
        stride: u64,
        committed: bool,
        progress: &impl Progress,
        survey: &mut Survey,
    ) {
        let mut totals = Totals::default();
        for block in self.blocks.iter() {
            let turns = block.turns();
            totals.handed_out += turns.div_ceil(2);
            if turns % 2 == 1 {
                totals.reservations += 1;
                totals.reserved += stride;
            } else if committed && block.is_lost(progress) {
                totals.quarantined += stride;
            } else if committed {
                *(if block.is_idle(progress) { &mut totals.idle } else { &mut totals.pending }) +=
                    stride;
                totals.largest_free = stride;
            }
        }
        self.pending(progress, false, |pending| survey.note(pending));
        survey.add(totals);
    }
}
