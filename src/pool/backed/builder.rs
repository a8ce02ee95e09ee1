//! Checks a pool's description, and builds it.

use std::sync::Arc;
use std::time::Duration;

use super::allocator::{Direct, Fixed, Heap};
use super::backing::{Backing, Stuck};
use super::budget::Budget;
use super::headroom::Headroom;
use super::line::Line;
use super::member::Strategy;
use super::meter::Meter;
use super::pressure::{Pressure, Relief};
use super::route::{Route, Routes};
use super::shard::Kind;
use super::{Core, DeviceState, Door, METERED, Member, Pool, Shard, SlabPolicy};
use crate::backend::Memory;
use crate::pool::{Block, LARGEST_ALIGNMENT, Points, check_alignment, check_count};
use crate::range::{LARGEST, Want};
use crate::sync::shim::{AtomicBool, AtomicU32, AtomicU64};
use crate::sync::{Notification, Os, Pins};
use crate::tuning::{GRANULE, PAGES_TO_SPARE_ONE, SMALL, SPREAD, USUAL_SLAB};
use crate::{Capabilities, Error, ErrorKind, Properties, Result, Shortage, Visibility};

/// Describes a [`Pool`]. With no [`member`](Self::member), it is one heap of the device's memory.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    device: Arc<DeviceState>,
    members: Vec<Member>,
    budget: u64,
    timeout: Option<Duration>,
    fair: bool,
    headroom: Vec<(u64, u8)>,
    relief: Option<Relief>,
    tracks_peak: bool,
}

impl PoolBuilder {
    pub(super) fn new(device: Arc<DeviceState>) -> Self {
        Self {
            device,
            members: Vec::new(),
            budget: u64::MAX,
            timeout: None,
            fair: false,
            headroom: Vec::new(),
            relief: None,
            tracks_peak: false,
        }
    }

    /// The most bytes that the pool ever holds from the backend. Pages and slabs count in full. A
    /// heap whose budget is less than one page uses slabs of the budget's size.
    pub fn budget(self, bytes: u64) -> Self {
        Self { budget: bytes, ..self }
    }

    /// How long a request with no deadline of its own blocks. By default it never gives up.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Serves blocked requests in the order they came, and nobody else while any is blocked. Small
    /// requests then cannot starve a large one, but they wait behind it with memory idle. A higher
    /// [`priority`](crate::Request::priority) still goes ahead.
    pub fn fair(self, fair: bool) -> Self {
        Self { fair, ..self }
    }

    /// Keeps `bytes` of the budget for requests of at least this
    /// [`priority`](crate::Request::priority). A lower one is served only if the live bytes, with its
    /// own, leave that much. Several calls add up.
    ///
    /// The lower priorities lose the fast path: they count the live bytes, one request at a time.
    pub fn headroom(mut self, bytes: u64, priority: u8) -> Self {
        self.headroom.push((bytes, priority));
        self
    }

    /// Calls `relieve` each time that a blocking call has found no room, before it sleeps or gives
    /// up. If that releases anything the request tries again, so it can evict one entry a call.
    ///
    /// It runs with none of the pool's locks held, on the thread that makes the request or polls it,
    /// or on a helper thread for a transient buffer. So several calls may run at once, and a thread
    /// must not allocate while it holds a lock that `relieve` takes. An allocation inside it that
    /// would wait is an error. When more becomes evictable with no release, signal the pool's
    /// [`notification`](Pool::notification), and the requests that sleep call it again.
    ///
    /// The pool drops it on closing. If it owns the pool or a queue, only [`Pool::close`] does that.
    pub fn on_pressure(self, relieve: impl Fn(&Shortage) + Send + Sync + 'static) -> Self {
        Self { relief: Some(Relief(Arc::new(relieve))), ..self }
    }

    /// Keeps [`peak_reserved_bytes`](crate::Stats::peak_reserved_bytes). Every request then leaves the
    /// fast path, as one with a [`tag`](crate::Request::tag) does.
    pub fn track_peak(self, tracks_peak: bool) -> Self {
        Self { tracks_peak, ..self }
    }

    /// Adds a member, after those added before.
    pub fn member(mut self, member: Member) -> Self {
        self.members.push(member);
        self
    }

    /// Builds the pool. It commits no memory yet.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the limits contradict each other, and
    /// [`Unsupported`](ErrorKind::Unsupported) if the device lacks its kind of memory.
    pub fn build(mut self) -> Result<Pool> {
        if self.members.is_empty() {
            self.members.push(Member::heap());
        }
        let (notification, pins, door) = Default::default();
        let members = self.members.iter().enumerate();
        let routes =
            members.map(|(at, member)| self.route(at, member, (&notification, &pins, &door)));
        let routes: Box<[Route]> = routes.collect::<Result<_>>()?;
        let policies = routes.iter().map(|route| route.shards[0].backing.policy);
        let headroom = Headroom::new(&self.headroom, self.budget)?;
        let state = u32::from(headroom.floor()) | if self.tracks_peak { METERED } else { 0 };
        Ok(Pool::from_core(Core {
            budget: Budget::new(self.budget, policies),
            backend: self.device.backend.clone(),
            device: self.device,
            routes: Routes::new(routes),
            notification,
            pins,
            door,
            is_changing: Default::default(),
            state: AtomicU32::new(state),
            timeout: self.timeout,
            line: Line::new(self.fair),
            headroom,
            pressure: Pressure::new(self.relief),
            meter: Meter::new(self.tracks_peak),
            outcomes: Default::default(),
            tally: Default::default(),
            cells: Default::default(),
            recorder: Default::default(),
        }))
    }

    fn route(
        &self,
        account: usize,
        member: &Member,
        (notification, pins, door): (&Arc<Notification<Os>>, &Arc<Pins>, &Arc<Door>),
    ) -> Result<Route> {
        let memory = self.memory(member)?;
        let is_heap = member.strategy == Strategy::Heap;
        if !(1..=if is_heap { 256 } else { 1 }).contains(&member.shards.unwrap_or(1)) {
            return Err(Error::invalid(
                "a heap has from 1 to 256 shards, and other members have 1",
            ));
        }
        if member.sizes.0 > member.sizes.1 {
            return Err(Error::invalid("a member's range of sizes is empty"));
        }
        let page = memory.page_size().filter(|&page| member.slabs.is_none() && page <= self.budget);
        let usual = USUAL_SLAB.min(self.budget.min(memory.largest_slab()) & !(GRANULE - 1));
        let policy = member.slabs.unwrap_or(match is_heap && page.is_none() {
            true => SlabPolicy::new().multiple(usual.max(GRANULE)),
            false => SlabPolicy::new(),
        });
        let policy = checked(policy.largest(policy.largest.min(memory.largest_slab())))?;
        let mut capabilities = Capabilities {
            properties: memory.properties(),
            smallest: member.sizes.0,
            largest: member.sizes.1.min(if is_heap && page.is_some() {
                LARGEST
            } else {
                policy.largest
            }),
            alignment: GRANULE,
            largest_alignment: LARGEST_ALIGNMENT,
        };
        let stuck = Stuck::default();
        let shard = |kind, policy, page| Shard {
            kind,
            notification: notification.clone(),
            pins: pins.clone(),
            door: door.clone(),
            backing: Backing::new(
                (memory.clone(), self.device.clone(), stuck.clone()),
                account,
                policy,
                page,
            ),
            notes: Default::default(),
        };
        let spreads = is_heap && member.shards.is_none() && member.slabs.is_none();
        let is_tight = is_heap
            && page
                .is_some_and(|page| (PAGES_TO_SPARE_ONE * page..u64::MAX).contains(&self.budget));
        let lanes = match member.strategy {
            Strategy::Direct => 0,
            _ => member.shards.unwrap_or(if spreads { SPREAD } else { 1 }),
        };
        let shards = if let Strategy::Fixed { size, alignment, count } = member.strategy {
            if member.slabs.is_some() {
                return Err(Error::invalid("a fixed pool has one slab, and takes no slab policy"));
            }
            let (blocks, size) = blocks(size, alignment, count)?;
            let block = Want { size, alignment: alignment.max(GRANULE) };
            capabilities.largest = capabilities.largest.min(size);
            (capabilities.alignment, capabilities.largest_alignment) =
                (block.alignment, block.alignment);
            let fixed = Arc::new(Fixed::new(blocks, block, notification.clone()));
            [shard(Kind::Fixed(fixed), policy, None)].into()
        } else {
            let heap = |_| shard(Kind::Heap(Heap::growing(is_tight)), policy, page);
            let direct = shard(Kind::Direct(Direct::default()), policy.smallest(0), None);
            (0..lanes << u32::from(is_tight)).map(heap).chain([direct]).collect()
        };
        Ok(Route {
            capabilities,
            shards,
            growable: Default::default(),
            lanes,
            deals: member.shards.is_some() && lanes > 1,
            spreads: AtomicBool::new(spreads),
            apart: AtomicU64::new(if is_tight { SMALL } else { 0 }),
        })
    }

    fn memory(&self, member: &Member) -> Result<Arc<dyn Memory>> {
        let memory = member
            .memory
            .clone()
            .map_or_else(|| self.device.backend.memory(member.properties), Ok)?;
        let is_unit = |unit: u64| unit >= GRANULE && check_alignment(unit).is_ok();
        if !is_unit(memory.alignment()) || !memory.page_size().is_none_or(is_unit) {
            let text = "the memory's alignment or page size is not a power of two from 256 to 2^30";
            return Err(Error::invalid(text));
        }
        if !memory.properties().satisfies(member.properties) {
            let text =
                format!("the memory is {:?}, not {:?}", memory.properties(), member.properties);
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(memory)
    }
}

impl Core {
    /// The pool that the handles of transient buffers live in. It is outside the budget, so that
    /// making a handle never waits.
    pub fn cells(&self) -> Result<&Pool> {
        if let Some(cells) = self.cells.get() {
            return Ok(cells);
        }
        let member = Member::heap().properties(Properties::new(Visibility::Upload));
        let member = member.slabs(SlabPolicy::new().smallest(64 << 10));
        let cells = PoolBuilder::new(self.device.clone()).member(member).build()?;
        Ok(self.cells.get_or_init(|| cells))
    }
}

/// The policy with its multiple and its largest slab in whole granules.
fn checked(policy: SlabPolicy) -> Result<SlabPolicy> {
    if !(1..=1 << 39).contains(&policy.multiple) || policy.most == 0 {
        return Err(Error::invalid(
            "the slab multiple is not from 1 to 2^39, or no slab is allowed",
        ));
    }
    let multiple =
        policy.multiple << GRANULE.ilog2().saturating_sub(policy.multiple.trailing_zeros());
    let largest = policy.largest.min(LARGEST) / multiple * multiple;
    if policy.smallest.max(1) > largest {
        return Err(Error::invalid("the smallest slab, once rounded, is above the largest slab"));
    }
    if policy.smallest > policy.largest_pool {
        return Err(Error::invalid("the smallest slab is above the largest pool"));
    }
    Ok(SlabPolicy { multiple, largest, ..policy })
}

/// A fixed pool's metadata, and the distance between its blocks.
fn blocks(size: u64, alignment: u64, count: u64) -> Result<(Box<[Block<Points>]>, u64)> {
    check_alignment(alignment)?;
    check_count(count).map_err(Error::invalid)?;
    let stride = size.checked_next_multiple_of(alignment.max(GRANULE));
    let stride = stride.filter(|stride| (1..=LARGEST).contains(&stride.saturating_mul(count)));
    let stride =
        stride.ok_or(Error::invalid("the blocks are empty, or above 2^47 bytes in all"))?;
    let mut blocks = Vec::new();
    let no_room = Error::fixed(ErrorKind::OutOfMemory, "no host memory for the blocks' metadata");
    blocks.try_reserve_exact(count as usize).map_err(|_| no_room)?;
    blocks.resize_with(count as usize, Block::default);
    Ok((blocks.into(), stride))
}
