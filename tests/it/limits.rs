//! The edges of what a pool takes, from its user and from its backend.

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use fencepool::arena::{self, Arena, Fixed};
use fencepool::backend::sim::{Call, Sim};
use fencepool::backend::{Memory, Slab};
use fencepool::{Error, ErrorKind, Member, Os, Pool, Properties, Request, Result, SlabPolicy};

use crate::simulated::*;

#[test]
fn a_limit_may_be_met_exactly() -> Result<()> {
    let policy = SlabPolicy::new().smallest(MIB).largest(MIB).largest_pool(MIB);
    let exact =
        builder(&Sim::new()).member(Member::heap().slabs(policy).sizes(KIB..=KIB)).build()?;
    assert_eq!(exact.conform(KIB)?.commit, MIB);
    let slabs = builder(&Sim::new()).member(Member::heap().slabs(policy)).build()?;
    assert_eq!(slabs.capabilities().next().unwrap().largest, MIB);
    assert_eq!(builder(&Sim::new()).build()?.conform(1 << 47)?.size, 1 << 47);
    assert_eq!(pool(&Sim::new(), 1000).conform(1)?.commit, 768);
    Ok(())
}

#[test]
fn a_fixed_pool_refuses_what_no_block_can_serve() -> Result<()> {
    for count in [0, (1 << 24) - 1] {
        let pool = builder(&Sim::new()).member(Member::fixed(256, 256, count)).build();
        assert_error(pool, ErrorKind::Invalid, "16,777,214 blocks");
    }
    let mut metadata = [MaybeUninit::uninit(); arena::fixed_metadata_size(2)];
    let pool = Fixed::<Os>::new(Arena::new(0, 128, 64), 64, &mut metadata)?;
    assert_error(pool.acquire(65, ANYONE), ErrorKind::TooLarge, "a block is 64");
    let aligned = |alignment| pool.acquire(Request::new(64).alignment(alignment), ANYONE);
    assert_error(aligned(128), ErrorKind::Invalid, "alignment");
    assert!(aligned(64)?.ready().is_some());
    Ok(())
}

#[test]
fn committing_ahead_stops_at_the_budget_and_at_the_driver() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 4 * PAGE);
    assert_error(pool.reserve(4 * PAGE + 1), ErrorKind::TooLarge, "the budget");
    sim.set_capacity(PAGE);
    assert_error(pool.reserve(2 * PAGE), ErrorKind::OutOfMemory, "the driver has no room");
    sim.set_capacity(u64::MAX);
    pool.reserve(4 * PAGE)
}

#[test]
fn the_largest_pool_counts_what_a_trim_gave_back() -> Result<()> {
    let member = Member::heap().slabs(SlabPolicy::new().largest_pool(4 * MIB));
    let pool = builder(&Sim::new()).member(member).build()?;
    let _live = pool.allocate(2 * MIB, ANYONE)?;
    drop(pool.allocate(2 * MIB, ANYONE)?);
    pool.trim(0)?;
    assert_error(pool.allocate(at_once(3 * MIB), ANYONE), ErrorKind::TimedOut, "exhausted");
    Ok(())
}

#[test]
fn a_fixed_members_padding_counts_towards_the_room_that_it_can_make() -> Result<()> {
    let (slab, heap) = (8 * KIB - 256, Member::heap().slabs(SlabPolicy::new()));
    let set = builder(&Sim::new()).member(Member::fixed(4 * KIB, 4 * KIB, 1)).member(heap);
    let pool = set.budget(slab).build()?;
    drop(pool.allocate(KIB, ANYONE)?);
    pool.allocate(at_once(slab), ANYONE).map(drop)
}

/// The sizes of the virtual ranges that a request asks for, where those above `most` get an error.
fn ranges_tried(most: u64, kind: ErrorKind) -> (Vec<u64>, bool) {
    let (sim, tried) = (Sim::new(), Arc::new(Mutex::new(Vec::new())));
    let list = tried.clone();
    sim.set_fault(move |&call| {
        let Call::Reserve { size, .. } = call else { return None };
        list.lock().unwrap().push(size / MIB);
        (size > most).then(|| Error::new(kind, "no address space"))
    });
    let pool = builder(&sim).build().unwrap();
    let served = pool.allocate(at_once(PAGE).alignment(8 * MIB), ANYONE).is_ok();
    (tried.lock().unwrap().clone(), served)
}

#[test]
fn a_heap_settles_for_less_address_space() {
    assert_eq!(ranges_tried(1024 * MIB, ErrorKind::OutOfMemory), (vec![65_536, 8192, 1024], true));
    let all = vec![65_536, 8192, 1024, 128, 16, 8];
    assert_eq!(ranges_tried(0, ErrorKind::OutOfMemory), (all, false));
    assert_eq!(ranges_tried(0, ErrorKind::Failed), (vec![65_536], false));
}

/// Memory that says what it is told to.
#[derive(Debug)]
struct Odd {
    alignment: u64,
    page: Option<u64>,
    rounds_to: u64,
    slab: Slab,
    released: Mutex<Vec<Slab>>,
}

impl Default for Odd {
    fn default() -> Self {
        let slab = Slab::new(0, KIB).with_address(KIB);
        Self { alignment: 256, page: None, rounds_to: 0, slab, released: Mutex::default() }
    }
}

// SAFETY: nothing touches its slabs.
unsafe impl Memory for Odd {
    fn properties(&self) -> Properties {
        Properties::DEVICE
    }

    fn alignment(&self) -> u64 {
        self.alignment
    }

    fn page_size(&self) -> Option<u64> {
        self.page
    }

    fn conform(&self, size: u64) -> u64 {
        size.max(self.rounds_to)
    }

    fn allocate(&self, _size: u64) -> Result<Slab> {
        Ok(self.slab)
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        self.released.lock().unwrap().push(slab);
        Ok(())
    }
}

fn on(memory: &Arc<Odd>) -> Result<Pool> {
    builder(&Sim::new()).member(Member::direct().memory(memory.clone())).build()
}

#[test]
fn memory_with_an_odd_unit_is_refused() -> Result<()> {
    for (alignment, page) in [(128, None), (384, None), (256, Some(128)), (256, Some(384))] {
        let memory = Arc::new(Odd { alignment, page, ..Odd::default() });
        assert_error(on(&memory), ErrorKind::Invalid, "not a power of two");
    }
    let greedy = on(&Arc::new(Odd { rounds_to: u64::MAX, ..Odd::default() }))?;
    assert_error(greedy.conform(1), ErrorKind::TooLarge, &format!("takes {} bytes", 1u64 << 48));
    Ok(())
}

#[test]
fn a_slab_that_is_not_what_was_asked_for_goes_back() -> Result<()> {
    for (size, address) in [(2 * KIB, KIB), (KIB, 0), (KIB, 128), (KIB, u64::MAX << 48)] {
        let slab = Slab::new(0, size).with_address(address);
        let memory = Arc::new(Odd { slab, ..Odd::default() });
        assert_error(on(&memory)?.acquire(KIB, ANYONE), ErrorKind::Failed, "the backend gave");
        assert_eq!(*memory.released.lock().unwrap(), [slab]);
    }
    Ok(())
}

#[test]
fn the_address_just_past_a_slab_is_foreign() -> Result<()> {
    let queue = pool(&with_slabs(), PAGE).queue()?;
    let end = queue.alloc(PAGE)?.address() + PAGE;
    assert_error(queue.record_use_raw(end - 1), ErrorKind::Invalid, "already freed");
    assert_error(queue.record_use_raw(end), ErrorKind::Invalid, "foreign");
    Ok(())
}
