//! One suite that every backend has to pass, on each of the four pools.
//!
//! ```text
//! conformance::run(&device).assert_passed();          // in a test
//! let report = conformance::run(&device);             // in a binary
//! println!("{report}");
//! ```
//!
//! The device has to finish its work unprompted, so `sim` needs a pace other than `Manual`. A check
//! that needs what a backend may lack (a stream that can wait for the host, memory that the CPU can
//! see) is reported as skipped. No check holds more than 64 MiB.

mod memory;
mod order;
mod pages;
mod rig;
mod semaphore;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fencepool::Device;
use fencepool::backend::Memory;
pub use pages::{Cpu, Probe};
pub use rig::PoolKind;
use rig::{Rig, Stop};

type Check = (&'static str, fn(&Rig) -> Result<(), Stop>);

macro_rules! checks {
    ($($name:ident),* $(,)?) => {
        pub const CHECKS: &[super::Check] = &[$((stringify!($name), $name)),*];
    };
}
use checks;

/// How one check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It held.
    Passed,
    /// The backend lacks what it needs.
    Skipped(&'static str),
    /// It did not hold, for this reason.
    Failed(String),
}

/// The verdict of each check on each pool. It prints as a summary, with a line for each that did not
/// pass.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report(pub Vec<(&'static str, PoolKind, Verdict)>);

/// Runs every check on every pool.
pub fn run(device: &Device) -> Report {
    run_matching(device, "")
}

/// Runs the checks whose names contain `filter`.
pub fn run_matching(device: &Device, filter: &str) -> Report {
    let checks = [memory::CHECKS, order::CHECKS, semaphore::CHECKS].concat();
    let chosen = checks.into_iter().filter(|(name, _)| name.contains(filter));
    let cases = chosen.flat_map(|check| PoolKind::ALL.map(|kind| (check, kind)));
    Report(cases.map(|((name, check), kind)| (name, kind, judge(device, kind, check))).collect())
}

/// Checks what a heap asks of pages: runs, and moves. `probe` shows that they keep their bytes.
pub fn run_pages(memory: &dyn Memory, probe: &dyn Probe) -> Report {
    let run = |check| verdict(|| pages::Pages::check(memory, probe, check));
    Report(pages::CHECKS.map(|check| (check.0, PoolKind::Heap, run(check))).into())
}

fn judge(device: &Device, kind: PoolKind, check: fn(&Rig) -> Result<(), Stop>) -> Verdict {
    verdict(|| {
        let rig = Rig::new(device, kind)?;
        check(&rig)?;
        rig.finish()
    })
}

fn verdict(check: impl FnOnce() -> Result<(), Stop>) -> Verdict {
    match catch_unwind(AssertUnwindSafe(check)) {
        Ok(Ok(())) => Verdict::Passed,
        Ok(Err(Stop::Lacks(what))) => Verdict::Skipped(what),
        Ok(Err(Stop::Error(error, place))) => Verdict::Failed(format!("{place}: {error}")),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Verdict::Failed(text.or(panic.downcast_ref().copied()).unwrap_or("panic").into())
        }
    }
}

impl Report {
    fn count(&self, is: fn(&Verdict) -> bool) -> usize {
        self.0.iter().filter(|(_, _, verdict)| is(verdict)).count()
    }

    /// How many checks were skipped.
    pub fn skipped(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Skipped(_)))
    }

    /// How many checks failed.
    pub fn failed(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Failed(_)))
    }

    /// Whether something passed, and nothing failed.
    pub fn passed(&self) -> bool {
        self.failed() == 0 && self.skipped() < self.0.len()
    }

    /// Panics with the report, unless it [`passed`](Self::passed).
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.passed(), "{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, kind, verdict) in &self.0 {
            match verdict {
                Verdict::Passed => {}
                Verdict::Skipped(what) => writeln!(f, "skipped {name} ({kind:?}): needs {what}")?,
                Verdict::Failed(why) => writeln!(f, "FAILED  {name} ({kind:?}): {why}")?,
            }
        }
        let (skipped, failed) = (self.skipped(), self.failed());
        write!(f, "{} passed, {skipped} skipped, {failed} failed", self.0.len() - skipped - failed)
    }
}
