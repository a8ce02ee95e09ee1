//! Runs of pages, and moves, on the backends that need no driver.

use std::sync::Arc;
use std::time::Duration;

use fencepool::backend::sim::{Call, Sim};
use fencepool::backend::{Backend, Memory, Slab};
use fencepool::{Device, Error, ErrorKind, Properties, Result};
use fencepool_testkit::conformance::{Cpu, run_pages};

const PAGE: u64 = 2 << 20;

fn simulated() -> Result<(Sim, Arc<dyn Memory>, Slab)> {
    let sim = Sim::new();
    let memory = sim.memory(Properties::DEVICE)?;
    let range = memory.reserve(16 * PAGE)?;
    sim.take_log();
    Ok((sim, memory, range))
}

/// Fails the calls with these numbers, from 0.
fn fail(sim: &Sim, numbers: &'static [usize]) {
    let mut calls = 0..;
    sim.set_fault(move |_| {
        numbers.contains(&calls.next()?).then(|| Error::new(ErrorKind::Failed, "no"))
    });
}

/// A backend that was written before there were runs.
#[derive(Debug)]
struct Singly(Arc<dyn Memory>);

// SAFETY: it passes each call on, with its caller's word.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl Memory for Singly {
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

    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        unsafe { self.0.decommit(range, offset) }
    }

    unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        unsafe { self.0.unreserve(range) }
    }
}

#[test]
fn each_backend_conforms() -> Result<()> {
    let (sim, memory, _) = simulated()?;
    let mut cases = vec![(memory.clone(), 0), (Arc::new(Singly(memory)), 2)];
    if cfg!(target_os = "linux") {
        cases.push((Device::host().memory(Properties::DEVICE)?, 0));
    }
    sim.set_moves_pages(false);
    cases.push((sim.memory(Properties::DEVICE)?, 2));
    for (memory, skipped) in cases {
        let report = run_pages(&*memory, &Cpu);
        assert!(report.passed() && report.skipped() == skipped, "{memory:?}: {report}");
    }
    assert_eq!(sim.committed_bytes(), 0);
    Ok(())
}

#[test]
fn a_run_that_fails_is_undone_or_says_what_is_left() -> Result<()> {
    // The fourth commit fails, and then the second decommit.
    for (faults, left) in [(&[0][..], 0), (&[3], 0), (&[3, 5], 2)] {
        for singly in [false, true] {
            let (sim, memory, range) = simulated()?;
            let memory: Arc<dyn Memory> = if singly { Arc::new(Singly(memory)) } else { memory };
            fail(&sim, faults);
            // SAFETY: nothing is mapped.
            let unfinished = unsafe { memory.commit_run(&range, PAGE, 5) }.unwrap_err();
            assert_eq!((unfinished.left, sim.committed_bytes()), (left, left * PAGE));
        }
    }
    Ok(())
}

#[test]
fn sim_logs_a_move_whole_or_not_at_all_and_counts_each_page_once() -> Result<()> {
    let (sim, memory, range) = simulated()?;
    let (at, size) = (|page| range.handle() + page * PAGE, PAGE);
    let from = [(range, 2 * PAGE), (range, 0)];
    // SAFETY: there is no memory, and sim refuses what breaks the contract.
    unsafe {
        memory.commit_run(&range, 0, 3).unwrap();
        assert_eq!(sim.driver_time(), Duration::from_micros(3 * 31 + 38));
        assert_eq!(sim.take_log(), [0, 1, 2].map(|page| Call::Commit { address: at(page), size }));
        fail(&sim, &[3]);
        assert_eq!(memory.remap(&from, &range, 8 * PAGE).unwrap_err().left, 0);
        assert!(memory.remap(&[from[0]; 2], &range, 8 * PAGE).is_err());
        assert!(memory.remap(&from, &range, PAGE).is_err() && memory.unmap(&range, 0).is_err());
        memory.remap(&from, &range, 8 * PAGE).unwrap();
        assert!(
            memory.decommit(&range, 0).is_err() && memory.remap(&from, &range, 12 * PAGE).is_err()
        );
        memory.unmap(&range, 0)?;
    }
    let retires = [2, 0].map(|page| Call::Retire { address: at(page), size });
    let remaps = [8, 9].map(|page| Call::Remap { address: at(page), size });
    assert_eq!(
        sim.take_log(),
        [&retires[..], &remaps, &[Call::Unmap { address: at(0), size }]].concat()
    );
    assert_eq!(sim.committed_bytes(), 3 * PAGE);
    assert_eq!(sim.driver_time(), Duration::from_micros(3 * 31 + 38 + 2 * 2 + 38 + 34));
    Ok(())
}
