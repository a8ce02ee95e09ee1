//! The checks and the benchmark that `tests/gpu/run.sh` runs on a machine with a GPU.

mod assumptions;
mod bench;
mod contenders;
mod graphs;
mod growable;
mod holds;
mod kernels;
mod memory;
mod race;
mod sleep;

use std::process::ExitCode;
use std::time::Duration;

use fencepool::backend::cuda::Cuda;
use fencepool::backend::hip::Hip;
use fencepool::{Deadline, Device, Properties};
use fencepool_gpu::OnQueue;
use fencepool_testkit::conformance;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
usage: fencepool-gpu conformance|holds cuda|hip
       fencepool-gpu contracts|race|graphs|moves|growable|full
       fencepool-gpu waits [--quick]
       fencepool-gpu growth|sleep MIB
       fencepool-gpu churn STEPS
       fencepool-gpu trace FILE";

/// Long enough for anything that is going to happen at all.
const PATIENCE: Duration = Duration::from_secs(20);

fn patience() -> Deadline {
    Deadline::after(PATIENCE)
}

fn require(holds: bool, otherwise: &str) -> Result {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// Checks every case, so that one which fails does not hide the others.
fn each<T>(
    cases: impl IntoIterator<Item = (&'static str, T)>,
    mut check: impl FnMut(&str, T) -> Result,
) -> Result {
    let failed = cases.into_iter().filter_map(|(name, case)| {
        check(name, case).inspect_err(|error| println!("FAILED: {name}: {error}")).err()
    });
    match failed.count() {
        0 => Ok(()),
        count => Err(format!("{count} failed").into()),
    }
}

/// The backend's first device, with each way in which it can get memory.
fn devices(backend: &str) -> Result<[(&'static str, Device); 2]> {
    let (pages, slabs) = match backend {
        "cuda" => (Device::new(Cuda::new(0)?), Device::new(Cuda::new(0)?.with_slabs())),
        "hip" => (Device::new(Hip::new(0)?.with_pages()), Device::new(Hip::new(0)?)),
        _ => return Err(USAGE.into()),
    };
    Ok([("slabs", slabs), ("pages", pages)])
}

fn conform(backend: &str) -> Result {
    each(devices(backend)?, |name, device| {
        let (mut report, memory) = (conformance::run(&device), device.memory(Properties::DEVICE)?);
        if memory.page_size().is_some() {
            report.0.extend(conformance::run_pages(&*memory, &OnQueue(device.queue()?)).0);
        }
        println!("{name}: {report}");
        require(report.passed(), "the backend does not conform")
    })
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["conformance", backend] => conform(backend),
        ["holds", backend] => holds::run(backend),
        ["contracts"] => assumptions::contracts(),
        ["waits"] => assumptions::waits(false),
        ["waits", "--quick"] => assumptions::waits(true),
        ["race"] => race::run(),
        ["graphs"] => graphs::run(),
        ["growth", mib] => memory::growth(mib),
        ["moves"] => memory::moves(),
        ["growable"] => growable::run(),
        ["sleep", mib] => sleep::run(mib),
        ["full"] => memory::full(),
        ["churn", steps] => bench::churn(steps),
        ["trace", file] => bench::trace(file),
        _ => Err(USAGE.into()),
    };
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
