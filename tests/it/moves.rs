//! A full pool maps its free pages again, side by side, in place of stalling the host.

use std::sync::{Arc, Once};

use fencepool::backend::sim::{Call, Sim};
use fencepool::backend::{Backend, Memory, Slab, Stream, Unfinished};
use fencepool::{Buffer, Device, DeviceWait, ErrorKind, Pool, Properties, Queue, Result};

use crate::simulated::*;

/// Fills a pool of six pages, and frees every other one on `queue`. Returns the rest.
fn with_gaps(queue: &Queue) -> Result<Vec<Buffer>> {
    let pages = (0..6).map(|_| queue.alloc(PAGE)).collect::<Result<Vec<_>>>()?;
    Ok(pages.into_iter().skip(1).step_by(2).collect())
}

#[test]
fn a_queues_own_pending_pages_move_with_no_wait() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&pool(&sim, 6 * PAGE));
    let _kept = with_gaps(&a)?;
    sim.take_log();
    let _whole = a.alloc(at_once(3 * PAGE))?;
    let stats = a.pool().stats();
    assert_eq!((page_calls(&sim), stats.waits, stats.stalls), ([0, 3, 0, 0], 0, 0));
    assert_balanced(&sim, a.pool());
    Ok(())
}

#[test]
fn another_queue_waits_on_the_device_for_pages_that_have_moved() -> Result<()> {
    let sim = Sim::new();
    let [a, b] = queues(&pool(&sim, 6 * PAGE));
    let (_kernel, _kept) = (Kernel::on(&a), with_gaps(&a)?);
    let unordered = b.alloc(at_once(3 * PAGE).device_wait(DeviceWait::Never));
    assert_error(unordered, ErrorKind::TimedOut, "over budget");
    let _whole = b.alloc(at_once(3 * PAGE))?;
    assert!(is_behind_a_kernel(&sim, &b));
    Ok(())
}

#[test]
fn only_the_pages_that_the_budget_has_no_room_for_move() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&pool(&sim, 8 * PAGE));
    let _kept = with_gaps(&a)?;
    sim.take_log();
    let _whole = a.alloc(at_once(3 * PAGE))?;
    assert_eq!(page_calls(&sim), [2, 1, 0, 0]);
    Ok(())
}

#[test]
fn pages_move_when_the_device_is_full() -> Result<()> {
    let sim = Sim::new();
    sim.set_capacity(6 * PAGE);
    let [a] = queues(&builder(&sim).build()?);
    let _kept = with_gaps(&a)?;
    a.alloc(at_once(3 * PAGE)).map(drop)
}

#[test]
fn more_pages_move_if_the_device_has_less_room_than_the_budget() -> Result<()> {
    for elsewhere in [0, 10 * PAGE] {
        let sim = Sim::new();
        sim.set_capacity(7 * PAGE + elsewhere);
        let neighbour = pool(&sim, u64::MAX);
        let _held = neighbour.allocate(elsewhere, ANYONE)?;
        let [a, b] = queues(&pool(&sim, 8 * PAGE));
        let _kept = with_gaps(&a)?;
        b.alloc(at_once(3 * PAGE))?;
    }
    Ok(())
}

#[test]
fn pages_move_for_the_device_though_the_budget_needs_none_to() -> Result<()> {
    let sim = Sim::new();
    sim.set_capacity(7 * PAGE);
    let [a, b] = queues(&pool(&sim, 8 * PAGE));
    let mut kept = with_gaps(&a)?;
    // Two pending pages are then on top, and the budget has room for two more beside them.
    kept.pop();
    b.alloc(at_once(4 * PAGE)).map(drop)
}

#[test]
fn an_old_place_is_unmapped_only_once_its_work_has_completed() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 6 * PAGE);
    let [a] = queues(&pool);
    let kept = with_gaps(&a)?;
    drop((a.alloc(at_once(3 * PAGE))?, kept));
    pool.trim(0)?;
    assert_eq!(page_calls(&sim), [6, 3, 0, 0]);
    finish(&sim, &a);
    pool.close(patience())?;
    assert_eq!((page_calls(&sim), sim.committed_bytes(), pool.stats().slabs), ([0, 0, 3, 6], 0, 0));
    Ok(())
}

#[test]
fn a_backend_that_cannot_move_pages_waits_for_them() -> Result<()> {
    let sim = Sim::new();
    sim.set_moves_pages(false);
    let [a] = queues(&pool(&sim, 6 * PAGE));
    let _kept = with_gaps(&a)?;
    assert_error(a.alloc(at_once(3 * PAGE)), ErrorKind::TimedOut, "over budget");
    finish(&sim, &a);
    a.alloc(at_once(3 * PAGE)).map(drop)
}

#[test]
fn a_move_that_fails_at_any_call_loses_nothing() -> Result<()> {
    for failing in 0..6 {
        let sim = Sim::new();
        let pool = pool(&sim, 6 * PAGE);
        let [a] = queues(&pool);
        let (kept, mut calls) = (with_gaps(&a)?, 0..);
        sim.set_fault(move |call| {
            let is_move = matches!(call, Call::Retire { .. } | Call::Remap { .. });
            (is_move && calls.next() == Some(failing)).then(unplugged)
        });
        assert_error(a.alloc(at_once(3 * PAGE)), ErrorKind::Failed, "unplugged");
        assert_balanced(&sim, &pool);
        drop((a.alloc(at_once(3 * PAGE))?, kept));
        finish(&sim, &a);
        pool.close(patience())?;
        assert_eq!(sim.committed_bytes(), 0);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn work_on_the_old_place_comes_ahead_of_the_new_owners() -> Result<()> {
    let [a, b] = queues(&Pool::builder(&Device::host()).budget(6 * PAGE).build()?);
    let (all, kernel) =
        ((0..6).map(|_| a.alloc(PAGE)).collect::<Result<Vec<_>>>()?, Kernel::on(&a));
    all.iter().try_for_each(|page| a.submit([page], |[bytes]| bytes.fill(1)))?;
    let kept: Vec<_> = all.into_iter().skip(1).step_by(2).collect();
    let whole = b.alloc(at_once(3 * PAGE))?;
    b.submit([&whole], |[bytes]| bytes.iter_mut().step_by(4096).for_each(|byte| *byte += 1))?;
    drop(kernel);
    let is_all = |buffer: &Buffer, value| {
        buffer.read_bytes(patience(), |bytes| bytes.iter().step_by(4096).all(|&it| it == value))
    };
    assert!(is_all(&whole, 2)? && is_all(&kept[0], 1)?);
    Ok(())
}

#[test]
fn no_page_goes_back_while_an_old_place_will_not_unmap() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&pool(&sim, 6 * PAGE));
    sim.set_fault(|call| matches!(call, Call::Unmap { .. }).then(unplugged));
    drop((with_gaps(&a)?, a.alloc(at_once(3 * PAGE))?));
    finish(&sim, &a);
    for _ in 0..2 {
        assert!(a.pool().trim(0).is_err());
        assert_balanced(&sim, a.pool());
    }
    assert_eq!(a.pool().close(patience()).unwrap_err().kind(), unplugged().kind());
    sim.set_fault(|_| None);
    a.pool().close(patience())?;
    assert_eq!([sim.committed_bytes(), a.pool().stats().committed_bytes], [0, 0]);
    Ok(())
}

/// A device whose first move fails, and cannot take back the first page that it had mapped.
#[derive(Debug)]
struct Stubborn(Sim);

#[derive(Debug)]
struct StubbornMemory(Arc<dyn Memory>, Once);

// SAFETY: the simulated device answers.
unsafe impl Backend for Stubborn {
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(StubbornMemory(self.0.memory(wanted)?, Once::new())))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        self.0.stream()
    }
}

// SAFETY: it passes each call on, with its caller's word.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl Memory for StubbornMemory {
    fn properties(&self) -> Properties {
        self.0.properties()
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        self.0.allocate(size)
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        unsafe { self.0.release(slab) }
    }

    fn page_size(&self) -> Option<u64> {
        self.0.page_size()
    }

    fn reserve(&self, size: u64) -> Result<Slab> {
        self.0.reserve(size)
    }

    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        unsafe { self.0.commit(range, offset) }
    }

    fn moves_pages(&self) -> bool {
        true
    }

    unsafe fn remap(&self, from: &[(Slab, u64)], to: &Slab, at: u64) -> Result<(), Unfinished> {
        let mut failure = None;
        self.1.call_once(|| failure = Some(Unfinished { error: unplugged(), left: 1, done: 2 }));
        failure.map_or_else(|| unsafe { self.0.remap(from, to, at) }, Err)
    }
}

fn stubborn_queue(pages: u64) -> Result<Queue> {
    Pool::builder(&Device::new(Stubborn(Sim::new()))).budget(pages * PAGE).build()?.queue()
}

#[test]
fn a_place_that_a_failed_move_has_left_mapped_is_not_used_again() -> Result<()> {
    let a = stubborn_queue(6)?;
    let kept = with_gaps(&a)?;
    assert_error(a.alloc(at_once(3 * PAGE)), ErrorKind::Failed, "unplugged");
    let stuck = kept[2].address() + PAGE;
    assert_eq!(a.alloc(at_once(3 * PAGE))?.address(), stuck + PAGE);

    let a = stubborn_queue(3)?;
    let mut cache = a.alloc_growable(3 * PAGE)?;
    drop(a.alloc(3 * PAGE)?);
    assert_error(a.resize(&mut cache, at_once(3 * PAGE)), ErrorKind::Failed, "unplugged");
    assert_error(a.resize(&mut cache, at_once(PAGE)), ErrorKind::Quarantined, "spoilt");
    Ok(())
}
