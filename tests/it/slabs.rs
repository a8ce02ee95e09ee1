//! Slab policy, the direct pool and the pool set.

use std::sync::{Arc, Mutex};
use std::thread;

use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::backend::{Memory, Slab};
use fencepool::{Caching, ErrorKind, Member, Outcome, Pool, Properties, Request, Resolved, Result};
use fencepool::{SlabPolicy, Usage, Visibility};

use crate::simulated::*;

fn with_policy(sim: &Sim, policy: SlabPolicy) -> Result<Pool> {
    builder(sim).member(Member::heap().slabs(policy)).build()
}

/// The sizes of the slabs that have been obtained since the log was last taken.
fn obtained(sim: &Sim) -> Vec<u64> {
    let size = |call| if let Call::Allocate { size, .. } = call { Some(size) } else { None };
    sim.take_log().into_iter().filter_map(size).collect()
}

#[test]
fn slabs_are_no_smaller_than_the_smallest_and_are_rounded_to_the_multiple() -> Result<()> {
    let sim = Sim::new();
    let queue = with_policy(&sim, SlabPolicy::new().smallest(MIB).multiple(768 * KIB))?.queue()?;
    let _held = [queue.alloc(1)?, queue.alloc(MIB)?, queue.alloc(1537 * KIB)?];
    assert_eq!(obtained(&sim), [1536 * KIB, 2304 * KIB]);
    Ok(())
}

#[test]
fn a_request_above_the_largest_slab_is_an_error_and_is_never_clamped() -> Result<()> {
    let sim = Sim::new();
    let pool = with_policy(&sim, SlabPolicy::new().largest(MIB))?;
    for request in [Request::new(MIB + 1), Request::new(MIB).alignment(4096)] {
        assert_error(pool.allocate(request, ANYONE), ErrorKind::TooLarge, "largest slab");
        assert_error(pool.conform(request), ErrorKind::TooLarge, "largest slab");
    }
    assert_eq!(pool.allocate(MIB, ANYONE)?.size(), MIB);
    assert_eq!(obtained(&sim), [MIB]);
    Ok(())
}

#[test]
fn at_the_most_slabs_or_the_largest_pool_a_request_waits_and_then_trades_slabs() -> Result<()> {
    for policy in [SlabPolicy::new().most(2), SlabPolicy::new().largest_pool(3 * MIB)] {
        let sim = Sim::new();
        let pool = with_policy(&sim, policy)?;
        let (first, _second) = (pool.allocate(MIB, ANYONE)?, pool.allocate(MIB, ANYONE)?);
        assert!(matches!(pool.acquire(2 * MIB, ANYONE)?, Outcome::Exhausted));
        let _large = thread::scope(|threads| {
            let blocked = Blocked::start(threads, &pool, || pool.allocate(2 * MIB, ANYONE));
            drop(first);
            blocked.woken()
        })?;
        assert_eq!((pool.stats().slabs, pool.stats().peak_committed_bytes), (2, 3 * MIB));
        assert_balanced(&sim, &pool);
    }
    let pool = with_policy(&Sim::new(), SlabPolicy::new().largest_pool(MIB))?;
    assert_error(pool.allocate(2 * MIB, ANYONE), ErrorKind::TooLarge, "largest pool");
    Ok(())
}

#[test]
fn limits_that_contradict_each_other_are_refused_by_name() {
    let (any, heap) = (SlabPolicy::new(), |policy| Member::heap().slabs(policy));
    for (member, words) in [
        (heap(any.smallest(2 * MIB).largest(MIB)), "above the largest slab"),
        (heap(any.multiple(2 * MIB).largest(MIB)), "above the largest slab"),
        (heap(any.smallest(u64::MAX)), "above the largest slab"),
        (heap(any.smallest(2 * MIB).largest_pool(MIB)), "above the largest pool"),
        (heap(any.multiple(0)), "multiple"),
        (heap(any.multiple(u64::MAX)), "multiple"),
        (heap(any.most(0)), "no slab"),
        (Member::fixed(KIB, 256, 4).slabs(any), "no slab policy"),
        (Member::heap().sizes(KIB..KIB), "sizes"),
        (Member::direct().shards(2), "shards"),
    ] {
        assert_error(builder(&Sim::new()).member(member).build(), ErrorKind::Invalid, words);
    }
}

#[test]
fn the_slab_made_for_an_odd_size_holds_it_and_is_the_one_that_conform_reports() -> Result<()> {
    for size in [15_630_480, 1, 255, 4097, MIB - 1] {
        for multiple in [1, 3, 1000, 4096, 3 * KIB, 1_000_003, 2 * MIB] {
            for alignment in [1, 256, 512, 4096, 64 * KIB, 2 * MIB] {
                let sim = Sim::new();
                let pool = with_policy(&sim, SlabPolicy::new().multiple(multiple))?;
                let request = at_once(size).alignment(alignment);
                let (told, got) = (pool.conform(request)?, pool.allocate(request, ANYONE)?);
                let (slab, offset) = got.locate().unwrap();
                assert!(offset + size <= slab.size() && slab.size() % multiple == 0);
                assert!(got.address() % told.alignment == 0 && told.alignment >= alignment);
                assert_eq!((got.size(), obtained(&sim)), (told.size, vec![told.commit]));
            }
        }
    }
    Ok(())
}

#[test]
fn a_dedicated_request_has_a_slab_to_itself() -> Result<()> {
    let sim = Sim::new();
    let pool = with_policy(&sim, SlabPolicy::new().smallest(MIB).multiple(64 * KIB))?;
    let (queue, alone) = (pool.queue()?, Request::new(KIB).dedicated(true));
    let _held = [queue.alloc(alone)?, queue.alloc(KIB)?, queue.alloc(alone)?, queue.alloc(KIB)?];
    assert_eq!(obtained(&sim), [64 * KIB, MIB, 64 * KIB]);
    let fixed = builder(&sim).member(Member::fixed(KIB, 256, 1)).build()?;
    assert_error(fixed.acquire(alone, ANYONE), ErrorKind::Unsupported, "dedicated");
    Ok(())
}

/// Slabs of a user's own, in steps of 64 KiB and with no addresses. It lists those that are out.
#[derive(Debug, Default)]
struct Own(Mutex<Vec<Option<u64>>>);

// SAFETY: each slab has a handle of its own, and no memory.
unsafe impl Memory for Own {
    fn properties(&self) -> Properties {
        Properties::DEVICE.with_usage(Usage::UNIFORM)
    }

    fn conform(&self, size: u64) -> u64 {
        size.next_multiple_of(64 * KIB)
    }

    fn largest_slab(&self) -> u64 {
        1024 * KIB
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        let mut slabs = self.0.lock().unwrap();
        slabs.push(Some(size));
        Ok(Slab::new(slabs.len() as u64 - 1, size))
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        assert_eq!(self.0.lock().unwrap()[slab.handle() as usize].take(), Some(slab.size()));
        Ok(())
    }
}

#[test]
fn slabs_come_from_the_users_callbacks_which_may_adjust_them() -> Result<()> {
    let (sim, own) = (Sim::new(), Arc::new(Own::default()));
    sim.set_pace(Pace::WhenAwaited);
    let member = Member::heap().memory(own.clone());
    let pool = builder(&sim).member(member.clone().slabs(SlabPolicy::new())).build()?;
    assert_eq!(pool.conform(KIB)?.commit, 64 * KIB);
    let queue = pool.queue()?;
    let [first, second] = [queue.alloc(KIB)?, queue.alloc(100 * KIB)?];
    assert_eq!(*own.0.lock().unwrap(), [Some(64 * KIB), Some(128 * KIB)]);
    let Resolved::Memory { slab, offset } = second.view(7, 1)?.resolve() else { panic!() };
    assert_eq!((slab.handle(), slab.address(), offset % 256), (1, None, 7));
    assert_error(first.into_raw(), ErrorKind::Unsupported, "no address");
    drop(second);
    pool.close(patience())?;
    assert_eq!((&*own.0.lock().unwrap(), obtained(&sim)), (&vec![None, None], vec![]));
    let other_kind = builder(&sim).member(member.properties(Properties::HOST)).build();
    assert_error(other_kind, ErrorKind::Unsupported, "Host");
    Ok(())
}

#[test]
fn no_slab_is_larger_than_its_memory_allows() -> Result<()> {
    for member in [Member::heap(), Member::direct(), Member::heap().slabs(SlabPolicy::new())] {
        let pool = builder(&Sim::new()).member(member.memory(Arc::new(Own::default()))).build()?;
        assert_eq!(pool.conform(1024 * KIB)?.commit, 1024 * KIB);
        assert_error(pool.allocate(1024 * KIB + 1, ANYONE), ErrorKind::TooLarge, "largest slab");
    }
    Ok(())
}

#[test]
fn a_direct_pool_has_a_slab_for_each_request_and_returns_it_only_when_complete() -> Result<()> {
    let sim = Sim::new();
    let pool = builder(&sim).member(Member::direct()).build()?;
    let queue = pool.queue()?;
    drop(queue.alloc(3 * MIB)?);
    let _second = queue.alloc(3 * MIB)?;
    assert_eq!(sim.committed_bytes(), 6 * MIB);
    finish(&sim, &queue);
    let _third = queue.alloc(1000)?;
    assert_eq!(sim.committed_bytes(), 3 * MIB + KIB);
    assert_eq!(obtained(&sim), [3 * MIB, 3 * MIB, KIB]);
    assert_error(pool.reserve(64 * MIB), ErrorKind::Unsupported, "direct");
    assert_balanced(&sim, &pool);
    Ok(())
}

fn set(sim: &Sim, budget: u64) -> Result<Pool> {
    let small = builder(sim).budget(budget).member(Member::fixed(4 * KIB, 256, 512));
    small.member(Member::heap().sizes(..=4 * MIB)).member(Member::direct()).build()
}

#[test]
fn a_set_routes_each_size_to_the_first_member_that_takes_it() -> Result<()> {
    let pool = set(&Sim::new(), 64 * MIB)?;
    let largest: Vec<_> = pool.capabilities().map(|member| member.largest).collect();
    assert_eq!(largest[..2], [4 * KIB, 4 * MIB]);
    let queue = pool.queue()?;
    let sizes = [1, 4 * KIB, 4 * KIB + 1, 4 * MIB + 1];
    let buffers = sizes.map(|size| queue.alloc(size).unwrap());
    let taken = buffers.each_ref().map(|buffer| buffer.allocation_size());
    assert_eq!(taken, [4 * KIB, 4 * KIB, 4 * KIB + 256, 4 * MIB + 256]);
    assert_eq!(pool.stats().committed_bytes, PAGE + PAGE + 4 * MIB + 256);

    let gap = builder(&Sim::new()).member(Member::heap().sizes(KIB..MIB)).build()?;
    assert_error(gap.acquire(1, ANYONE), ErrorKind::Invalid, "no member");
    assert_error(gap.acquire(MIB, ANYONE), ErrorKind::TooLarge, "largest size");
    Ok(())
}

#[test]
fn a_miss_in_one_member_trims_the_others_once_their_work_completes() -> Result<()> {
    let sim = Sim::new();
    let pool = set(&sim, 6 * MIB)?;
    let queue = pool.queue()?;
    drop([queue.alloc(KIB)?, queue.alloc(4 * MIB)?]);
    let huge = thread::scope(|threads| {
        let blocked = Blocked::start(threads, &pool, || queue.alloc(6 * MIB));
        assert_eq!(pool.stats().decommits, 0);
        finish(&sim, &queue);
        blocked.woken()
    })?;
    drop(huge);
    finish(&sim, &queue);
    let _small = queue.alloc(at_once(KIB))?;
    assert_eq!((sim.committed_bytes(), pool.stats().peak_committed_bytes), (PAGE, 6 * MIB));
    assert_balanced(&sim, &pool);
    Ok(())
}

#[test]
fn ranges_are_shared_only_between_compatible_requests() -> Result<()> {
    let [cached, combined] =
        [Caching::Cached, Caching::Uncached].map(|caching| Properties::HOST.with_caching(caching));
    let kinds = [Properties::DEVICE, cached, combined];
    let members = kinds.map(|kind| Member::heap().properties(kind));
    let pool = members.into_iter().fold(builder(&Sim::new()), |it, member| it.member(member));
    let queue = pool.build()?.queue()?;
    let place = |kind| queue.alloc(Request::new(KIB).properties(kind)).map(|it| it.address());
    let [device, cached, combined] = kinds.map(|kind| place(kind).unwrap());
    assert!(device != cached && cached != combined && combined != device);

    let upload = Properties::new(Visibility::Upload);
    assert_eq!(place(Properties::ANY.with_usage(Usage::STORAGE))?, device);
    assert_eq!(place(Properties::new(Visibility::Readback))?, cached);
    assert_eq!(place(upload.with_caching(Caching::Uncached))?, combined);
    assert_error(place(Properties::SHARED), ErrorKind::Unsupported, "Both");

    let uniform = builder(&Sim::new()).member(Member::heap().memory(Arc::new(Own::default())));
    let storage = Request::new(KIB).properties(Properties::ANY.with_usage(Usage::STORAGE));
    assert_error(uniform.build()?.conform(storage), ErrorKind::Unsupported, "STORAGE");
    Ok(())
}
