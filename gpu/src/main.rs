//! The checks and the benchmark that `gpu/run.sh` runs on a machine with a GPU.

mod bench;
mod holds;
mod race;

use std::process::ExitCode;

use fencepool::Device;
use fencepool::backend::cuda::Cuda;
use fencepool::backend::hip::Hip;
use fencepool_testkit::conformance;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
usage: fencepool-gpu conformance cuda|hip
       fencepool-gpu holds cuda|hip
       fencepool-gpu race
       fencepool-gpu bench CHURN_STEPS TRACE";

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
    let mut passed = true;
    for (memory, device) in devices(backend)? {
        let report = conformance::run(&device);
        println!("{memory}: {report}");
        passed &= report.passed();
    }
    if passed { Ok(()) } else { Err("the backend does not conform".into()) }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["conformance", backend] => conform(backend),
        ["holds", backend] => holds::run(backend),
        ["race"] => race::run(),
        ["bench", steps, trace] => bench::run(steps, trace),
        _ => Err(USAGE.into()),
    };
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
