//! A search of the stacks in instalments.
//!
//! It has no time to look for a block before it digs, so it trusts the floors. Those are exact for
//! one timeline. For two, it may turn a stack over and find nothing.

use core::ops::Deref;

use super::block::Watch;
use super::shelves::Shelf;
use super::wide::Wide;
use super::{Block, Fixed, Taken};
use crate::range::{Cursor, Work};
use crate::sync::TaggedStack;
use crate::timeline::Timeline;
use crate::{Notification, Platform};

struct Digger<'a, R> {
    reach: &'a R,
    work: Work,
    moved: bool,
}

/// The work ran out.
struct Spent;

impl<W: Wide + 'static, B: Deref<Target = [Block<W>]>> Fixed<B> {
    /// Pops one block that is within `reach`, and at most `work` in all. Without a cursor it looks
    /// only at the top of each stack. `Err` says where to go on.
    pub fn take_capped<P: Platform>(
        &self,
        reach: &impl Fn(Timeline) -> u64,
        thorough: Option<Cursor>,
        work: Work,
        notification: &Notification<P>,
    ) -> Result<Option<Taken>, Cursor> {
        let mut digger = Digger { reach, work, moved: false };
        let mut search = |from: u32, dig| {
            // Shelves are only ever added, which can repeat a stack but never skip one.
            let stacks = self.shelves.all().flat_map(|shelf| [(shelf, 1), (shelf, 0)]);
            let mut rest = (0..).zip(stacks).skip(from as usize);
            rest.find_map(|(at, (shelf, side))| {
                self.dig(shelf, side, dig, &mut digger).map_err(|Spent| at).transpose()
            })
        };
        let from = thorough.map_or(0, Cursor::steps);
        let found = match search(0, false) {
            None if thorough.is_some() => search(from, true),
            found => found.map(|found| found.map_err(|_| from)),
        };
        if digger.moved {
            // Another thread may have looked while a block was between two stacks.
            notification.signal();
        }
        found.transpose().map_err(Cursor::after_steps)
    }

    fn dig(
        &self,
        shelf: &Shelf,
        side: usize,
        deep: bool,
        digger: &mut Digger<'_, impl Fn(Timeline) -> u64>,
    ) -> Result<Option<Taken>, Spent> {
        let (stack, other) = (&shelf.stacks[side % 2], &shelf.stacks[(side + 1) % 2]);
        loop {
            let top = stack.top();
            let Some((index, block)) = top.index().and_then(|at| Some((at, self.block(at)?)))
            else {
                return Ok(None);
            };
            let (watch, floor) = (block.watch(), shelf.key().at(block.floor()));
            let usable = watch.is_within(digger.reach);
            let worth_a_pop = usable || deep && floor.is_within(digger.reach);
            if !worth_a_pop && stack.top() == top {
                return Ok(None);
            }
            if !digger.work.spend() {
                return Err(Spent);
            }
            if worth_a_pop && stack.try_pop(top, &block.link) {
                if !usable {
                    self.push(other, index, block, watch);
                } else if let Some(blocker) = block.blocker(digger.reach) {
                    self.shelve(index, block, Watch([blocker, watch.0[0]]));
                } else {
                    TaggedStack::chain(&block.link, None);
                    return Ok(Some(Taken(Some(index))));
                }
                digger.moved = true;
            }
        }
    }
}
