//! A member as it runs: which requests it takes, and what each really costs.

use super::part::Shape;
use super::{Core, GRANULE, Part, SlabPolicy};
use crate::pool::check_block;
use crate::range::{LARGEST, Want};
use crate::sync::shim::AtomicU64;
use crate::sync::shim::Ordering::Relaxed;
use crate::{Capabilities, Error, ErrorKind, Properties, Request, Result};

pub struct Group {
    pub capabilities: Capabilities,
    /// `multiple` is a multiple of the granule, and `largest` a multiple of that.
    pub policy: SlabPolicy,
    /// The shards; as many again for small requests, if those were to be kept apart; and last the
    /// part for dedicated slabs, if there is one.
    pub parts: Box<[Part]>,
    pub shards: u32,
    /// Requests under this size are kept apart. It is only a hint: any shard can serve any request.
    pub apart: AtomicU64,
}

/// What a request really takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The size of its reservation.
    pub size: u64,
    /// What its address is a multiple of.
    pub alignment: u64,
    /// The bytes that an empty pool would commit for it.
    pub commit: u64,
}

/// Where a request goes.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub group: &'a Group,
    pub part: &'a Part,
    pub want: Want,
    pub commit: u64,
}

impl Group {
    #[inline(always)]
    fn takes(&self, request: &Request) -> bool {
        let can = &self.capabilities;
        (can.smallest..=can.largest).contains(&request.size)
            && (request.alignment <= GRANULE || request.alignment <= can.largest_alignment)
            && self.suits(request)
    }

    #[inline(always)]
    fn suits(&self, request: &Request) -> bool {
        self.capabilities.properties.satisfies(request.properties)
            && (!request.dedicated || self.parts.len() > self.shards as usize)
    }

    #[inline(always)]
    fn finds_plain(&self, request: &Request) -> bool {
        request.size != 0
            && request.alignment.is_power_of_two()
            && request.alignment <= self.capabilities.alignment.max(GRANULE)
            && !request.dedicated
            && !request.work.is_capped()
    }

    #[inline(always)]
    pub fn part(&self, lane: u32, size: u64, dedicated: bool) -> &Part {
        let small = u32::from(size < self.apart.load(Relaxed));
        match self.shards {
            _ if dedicated => &self.parts[self.parts.len() - 1],
            0 | 1 => &self.parts[small as usize],
            shards => &self.parts[(lane % shards + small * shards) as usize],
        }
    }

    /// The bytes that `part` commits for a range when it is empty.
    pub fn commit(&self, part: &Part, want: Want) -> Result<u64> {
        let size = match (&part.shape, part.page) {
            (_, Some(page)) => return Ok(want.size.next_multiple_of(page)),
            (Shape::Blocks(blocks), _) => blocks.bytes(),
            (Shape::Heap(_), _) => want.size,
        };
        let padding = want.alignment.saturating_sub(part.memory.alignment());
        let smallest = if part.dedicated { 0 } else { self.policy.smallest };
        let size = (size + padding).max(smallest).next_multiple_of(self.policy.multiple);
        let size = part.memory.conform(size).clamp(size, 2 * LARGEST).next_multiple_of(GRANULE);
        match size <= self.policy.largest {
            true => Ok(size),
            false => Err(Error::too_large(size, &"the largest slab", self.policy.largest)),
        }
    }
}

impl Core {
    /// A loop, since a closure would make the caller store its request to memory.
    #[inline(always)]
    #[allow(clippy::manual_find)]
    fn group_for(&self, request: &Request) -> Option<&Group> {
        for group in &self.groups {
            if group.takes(request) {
                return Some(group);
            }
        }
        None
    }

    /// The part for a request that needs nothing special. It agrees with [`route`](Self::route).
    #[inline(always)]
    pub(super) fn plain_route(&self, request: &Request, lane: u32) -> Option<&Part> {
        let group = self.group_for(request)?;
        (group.finds_plain(request) && self.is_calm())
            .then(|| group.part(lane, request.size, false))
    }

    /// The same, if the request goes to the first member and that has one part.
    #[inline(always)]
    pub(super) fn first_route(&self, request: &Request) -> Option<&Part> {
        let group = self.groups.first()?;
        let plain = group.takes(request) && group.finds_plain(request) && self.is_calm();
        group.parts.first().filter(|_| plain)
    }

    /// `None` for a request of size 0. An error means that it can never succeed.
    pub(super) fn route(&self, request: &Request, lane: u32) -> Result<Option<Route<'_>>> {
        let mut want = request.want(GRANULE)?;
        if want.size == 0 {
            return Ok(None);
        }
        let group = self.group_for(request).ok_or_else(|| self.no_route(request))?;
        let part = group.part(lane, request.size, request.dedicated);
        if let Shape::Blocks(blocks) = &part.shape {
            want = Want { size: blocks.stride, alignment: group.capabilities.alignment };
        }
        let commit = group.commit(part, want)?;
        if commit > group.policy.largest_pool {
            return Err(Error::too_large(commit, &"the largest pool", group.policy.largest_pool));
        }
        match self.budget.load(Relaxed) {
            budget if commit > budget => Err(Error::too_large(commit, &"the budget", budget)),
            _ => Ok(Some(Route { group, part, want, commit })),
        }
    }

    /// The size and the kind of memory that a request gets. An error means that it never does.
    pub fn describe(&self, request: &Request) -> Result<(u64, Properties)> {
        self.check_open()?;
        let route = self.route(request, 0)?;
        Ok(route.map_or((0, Properties::ANY), |at| (at.want.size, at.part.memory.properties())))
    }

    fn no_route(&self, request: &Request) -> Error {
        let suited = self.groups.iter().filter(|group| group.suits(request));
        let Some(group) = suited.max_by_key(|group| group.capabilities.largest) else {
            let dedicated = if request.dedicated { "dedicated " } else { "" };
            let text = format!("the pool has no {dedicated}memory with {:?}", request.properties);
            return Error::new(ErrorKind::Unsupported, text);
        };
        let (can, part) = (&group.capabilities, group.part(0, request.size, request.dedicated));
        let own_reason = match &part.shape {
            Shape::Blocks(blocks) => check_block(request, blocks.stride, can.alignment),
            Shape::Heap(_) => {
                request.want(GRANULE).and_then(|want| group.commit(part, want)).map(drop)
            }
        };
        own_reason.err().unwrap_or(match request.size > can.largest {
            true => Error::too_large(request.size, &"the pool's largest size", can.largest),
            false => Error::invalid("no member of the pool takes this size"),
        })
    }
}
