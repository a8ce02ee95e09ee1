//! The pool's side of a growable buffer: its range, and the requests that add pages to it.

use std::num::NonZeroU32;

use super::allocator::Growables;
use super::backing::Backing;
use super::route::{Route, Routes, Target};
use super::shard::Kind;
use super::{Allocation, Core, Requester, Shard};
use crate::pool::request::Place;
use crate::range::{Claim, Want};
use crate::timeline::{Frontier, Reach, Table};
use crate::tuning::GRANULE;
use crate::{Error, ErrorKind, Request, Reservation, Result};

const STRANGER: Error = Error::invalid("a growable buffer is resized on a queue of its own pool");

impl Route {
    /// The shard of its growable buffers, once it has had one.
    fn growables(&self) -> Option<(&Shard, &Growables)> {
        let shard = self.growable.get()?;
        let Kind::Growable(growables) = &shard.kind else { return None };
        Some((shard, growables))
    }

    fn add_growables(&self) -> Option<(&Shard, &Growables)> {
        let Shard { backing, notification, pins, door, .. } = &self.shards[0];
        let (page, source) = (
            backing.page?,
            (backing.memory.clone(), backing.device.clone(), backing.stuck.clone()),
        );
        self.growable.get_or_init(|| {
            Box::new(Shard {
                // SAFETY: the shards are boxed, and this route owns both them and the result.
                kind: Kind::Growable(Box::new(unsafe { Growables::new(page, &self.shards) })),
                notification: notification.clone(),
                pins: pins.clone(),
                door: door.clone(),
                backing: Backing::new(source, backing.account, backing.policy, Some(page)),
                notes: Default::default(),
            })
        });
        self.growables()
    }
}

impl Routes {
    /// Where a growth goes.
    pub(super) fn target_at(&self, place: Place, want: Want) -> Result<Target<'_>> {
        let route = self.iter().nth(place.route as usize).ok_or(STRANGER)?;
        let (shard, growables) = route.growables().ok_or(STRANGER)?;
        let (span, place) = (growables.span(place.index.get()), Some(place));
        let held = span.end - span.start;
        Ok(Target { route, shard, want, commit: want.size, is_dedicated: true, place, held })
    }
}

impl Core {
    /// Reserves addresses for `request.size` bytes, and returns the first. It commits nothing.
    pub fn open_growable(
        &self,
        request: &Request,
        who: Requester<'_>,
    ) -> Result<(Allocation, u64)> {
        let want = request.want(GRANULE)?;
        if want.size == 0 {
            return Err(Error::invalid("a growable buffer's capacity cannot be 0"));
        }
        let mut suited =
            self.routes.iter().filter(|route| route.properties().satisfies(request.properties));
        let (shard, growables) = suited.find_map(Route::add_growables).ok_or_else(|| {
            let text = format!(
                "a growable buffer needs a heap that grows by pages, under a budget of one page or \
                 more, and the pool has none with {:?}",
                request.properties
            );
            Error::new(ErrorKind::Unsupported, text)
        })?;
        if want.alignment > growables.page {
            return Err(Error::invalid("a growable buffer is aligned to a page, and no more"));
        }
        let reach = Reach::new(who.known, &Table);
        let reach = who.queue.map_or(reach, |queue| reach.of_queue(queue));
        let (mut ledger, size) = (self.budget.ledger(), want.size.next_multiple_of(growables.page));
        self.check_open()?;
        let (index, address) = growables.open(&shard.backing, &mut ledger, size, &reach)?;
        self.count(shard, index, request, 0);
        // SAFETY: the shard has just handed it out.
        Ok((unsafe { Allocation::new(shard, index) }, address))
    }

    /// The pages of one of this pool's growable buffers.
    pub fn pages_of(&self, allocation: &Allocation) -> Result<Pages<'_>> {
        let theirs = allocation.shard().ok_or(STRANGER)?;
        let route = self.routes.iter().nth(theirs.backing.account);
        let ours = route.and_then(Route::growables).filter(|(it, _)| std::ptr::eq(*it, theirs));
        let ((shard, growables), index) =
            ours.zip(NonZeroU32::new(allocation.index())).ok_or(STRANGER)?;
        let place = Place { route: shard.backing.account as u32, index };
        Ok(Pages { core: self, shard, growables, place })
    }
}

/// The pages of one growable buffer. Only one thread at a time changes them.
pub struct Pages<'pool> {
    core: &'pool Core,
    shard: &'pool Shard,
    growables: &'pool Growables,
    place: Place,
}

impl Pages<'_> {
    fn size(&self) -> u64 {
        let span = self.growables.span(self.place.index.get());
        span.end - span.start
    }

    /// The request for the pages that the buffer lacks for `request.size` bytes, if it lacks any.
    pub fn growth(&self, request: Request) -> Option<Request> {
        let size = request.size.next_multiple_of(self.growables.page).saturating_sub(self.size());
        (size != 0).then_some(Request { size, alignment: 1, place: Some(self.place), ..request })
    }

    /// # Safety
    ///
    /// `growth` is the answer to the latest [`growth`](Self::growth), and the buffer's death frontier
    /// is after its birth.
    pub unsafe fn join(&self, growth: Reservation<'_>, who: Requester<'_>) {
        self.growables.join(self.place.index.get(), growth.dismantle().1);
        self.shard.recount(self.place.index.get(), &self.core.meter, self.size());
        self.retrace(who);
    }

    /// Frees the pages that `len` bytes do not need.
    ///
    /// # Safety
    ///
    /// Nothing touches the bytes from `len` on after `death`.
    pub unsafe fn cut(&self, len: u64, death: &Frontier, who: Requester<'_>) {
        let size = len.next_multiple_of(self.growables.page);
        if size < self.size() {
            self.shard.recount(self.place.index.get(), &self.core.meter, size);
            self.growables.cut(self.place.index.get(), size, death);
            self.retrace(who);
            self.shard.notification.signal();
        }
    }

    /// A trace knows no resize, and shows one as a free and an allocation.
    fn retrace(&self, who: Requester<'_>) {
        let (index, birth) = (self.place.index.get(), Frontier::new());
        self.shard.note_for_trace(index, &birth);
        self.core.trace(|trace| {
            let claim = Claim { index, address: 0, birth, fresh: false };
            let size = Some(self.size()).filter(|&size| size != 0);
            size.inspect(|&size| trace.alloc(self.shard, &claim, size, who));
        });
    }
}
