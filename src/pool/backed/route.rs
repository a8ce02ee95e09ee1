//! A member as it runs: which requests it takes, the shard that each goes to, and what each costs.

use std::sync::OnceLock;

use super::Shard;
use super::allocator::{Demand, Effort};
use crate::pool::check_block;
use crate::pool::request::Place;
use crate::range::Want;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, AtomicU32, AtomicU64};
use crate::timeline::{Reach, Table};
use crate::tuning::GRANULE;
use crate::{Capabilities, Error, ErrorKind, Properties, Request, Result};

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

/// Picks a requester's shard.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    /// The queue's number in its pool.
    pub number: u32,
    /// How often contention has moved it on.
    pub moves: u32,
}

impl Lane {
    pub const FIRST: Self = Self { number: 0, moves: 0 };
}

pub struct Route {
    pub capabilities: Capabilities,
    /// One for each lane; as many again for small requests, if those were to be kept apart; and last
    /// the direct one for dedicated slabs, unless the member is fixed.
    pub shards: Box<[Shard]>,
    /// Made for the first growable buffer.
    pub growable: OnceLock<Box<Shard>>,
    /// 0 for a direct member.
    pub lanes: u32,
    /// Queues are dealt out to the lanes in turn. Otherwise they all start in the first.
    pub deals: bool,
    /// Contention may move a queue to another lane.
    pub spreads: AtomicBool,
    /// Requests under this size are kept apart. It is only a hint: any shard can serve any request.
    pub apart: AtomicU64,
}

/// Where a request goes.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub route: &'a Route,
    pub shard: &'a Shard,
    pub want: Want,
    /// What the shard commits for it when it has nothing.
    pub commit: u64,
    pub is_dedicated: bool,
    pub place: Option<Place>,
    /// The bytes that a growable buffer has already.
    pub held: u64,
}

pub struct Routes {
    routes: Box<[Route]>,
    /// Counts the pool's queues.
    queues: AtomicU32,
}

impl Route {
    pub fn properties(&self) -> Properties {
        self.capabilities.properties
    }

    pub fn all_shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().chain(self.growable.get().map(|shard| &**shard))
    }

    fn is_fixed(&self) -> bool {
        self.shards.len() == self.lanes as usize
    }

    #[inline(always)]
    pub fn takes(&self, request: &Request) -> bool {
        let can = &self.capabilities;
        (can.smallest..=can.largest).contains(&request.size)
            && (request.alignment <= GRANULE || request.alignment <= can.largest_alignment)
            && self.suits(request)
    }

    #[inline(always)]
    fn suits(&self, request: &Request) -> bool {
        self.properties().satisfies(request.properties) && !(request.dedicated && self.is_fixed())
    }

    /// Whether a request that it takes asks for nothing that the fast path would have to check.
    #[inline(always)]
    pub fn finds_plain(&self, request: &Request) -> bool {
        request.size != 0
            && request.alignment.is_power_of_two()
            && request.alignment <= self.capabilities.alignment.max(GRANULE)
            && !request.dedicated
            && request.tag.is_none()
            && !request.work.is_capped()
    }

    #[inline(always)]
    pub fn shard(&self, lane: Lane, size: u64) -> &Shard {
        let small = u32::from(size < self.apart.load(Relaxed));
        let lane = match self.deals {
            true => lane.number % self.lanes,
            false => lane.moves & self.lanes.saturating_sub(1),
        };
        &self.shards[(lane + small * self.lanes) as usize]
    }

    pub fn target(&self, want: Want, lane: Lane, dedicated: bool) -> Result<Target<'_>> {
        let is_dedicated = dedicated || self.lanes == 0;
        let shard = match self.shards.last() {
            Some(direct) if is_dedicated => direct,
            _ => self.shard(lane, want.size),
        };
        let (want, held) = shard.allocator().round(want);
        let commit = shard.backing.commit_for(held)?;
        Ok(Target { route: self, shard, want, commit, is_dedicated, place: None, held: 0 })
    }
}

impl<'a> Target<'a> {
    /// The shards whose memory could serve the request as it is: its own first.
    pub fn siblings(self) -> impl Iterator<Item = &'a Shard> {
        let Self { route, shard, is_dedicated, .. } = self;
        let shared = route.shards.len() - usize::from(!route.is_fixed());
        let others = route.shards[..shared].iter().filter(move |&it| !std::ptr::eq(it, shard));
        [shard].into_iter().chain(others.filter(move |_| !is_dedicated))
    }

    pub fn demand<'r>(&self, reach: Option<Reach<'r, Table>>, effort: Effort) -> Demand<'r> {
        Demand { want: self.want, commit: self.commit, reach, effort, place: self.place }
    }
}

impl Routes {
    pub fn new(routes: Box<[Route]>) -> Self {
        Self { routes, queues: AtomicU32::new(0) }
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Route> {
        self.routes.iter()
    }

    /// A pool has one at least.
    #[inline(always)]
    pub fn first(&self) -> &Route {
        &self.routes[0]
    }

    /// The number of a new queue.
    pub fn next_queue(&self) -> u32 {
        self.queues.fetch_add(1, Relaxed)
    }

    /// A loop, since a closure would make the caller store its request to memory.
    #[inline(always)]
    #[allow(clippy::manual_find)]
    pub fn find(&self, request: &Request) -> Option<&Route> {
        for route in &self.routes {
            if route.takes(request) {
                return Some(route);
            }
        }
        None
    }

    /// `None` for a request of size 0. An error means that it can never succeed.
    pub fn target(&self, request: &Request, lane: Lane, budget: u64) -> Result<Option<Target<'_>>> {
        let want = request.want(GRANULE)?;
        if want.size == 0 {
            return Ok(None);
        }
        let target = match request.place {
            Some(place) => self.target_at(place, want)?,
            None => {
                let route = self.find(request).ok_or_else(|| self.why_none(request, want))?;
                route.target(want, lane, request.dedicated)?
            }
        };
        let largest_pool = target.shard.backing.policy.largest_pool;
        let device = (&"the device's memory", target.shard.backing.memory.capacity());
        for (name, limit) in [(&"the largest pool", largest_pool), (&"the budget", budget), device]
        {
            if target.held + target.commit > limit {
                return Err(Error::too_large(target.held + target.commit, name, limit));
            }
        }
        Ok(Some(target))
    }

    fn why_none(&self, request: &Request, want: Want) -> Error {
        let suited = self.iter().filter(|route| route.suits(request));
        let Some(route) = suited.max_by_key(|route| route.capabilities.largest) else {
            let dedicated = if request.dedicated { "dedicated " } else { "" };
            let text = format!("the pool has no {dedicated}memory with {:?}", request.properties);
            return Error::new(ErrorKind::Unsupported, text);
        };
        let can = &route.capabilities;
        let own_reason = match route.is_fixed() {
            true => check_block(request, route.shards[0].reserved_for(1), can.alignment),
            false => route.target(want, Lane::FIRST, request.dedicated).map(drop),
        };
        own_reason.err().unwrap_or(match request.size > can.largest {
            true => Error::too_large(request.size, &"the pool's largest size", can.largest),
            false => Error::invalid("no member of the pool takes this size"),
        })
    }
}
