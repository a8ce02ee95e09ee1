//! `--backend`: opening a device by name.

use fencepool::Device;
use fencepool::backend::sim::{Pace, Sim};

use crate::trace::limits;
use crate::verify::{HostStamper, Stamper};
use crate::{Error, Result};

/// The choices for `--backend`.
pub const NAMES: [&str; 4] = ["host", "sim", "cuda", "hip"];

/// A device to replay on.
#[derive(Debug)]
pub struct Target {
    /// Where the pool gets memory and streams.
    pub device: Device,
    /// How `--verify` touches that memory, if anything can.
    pub stamper: Option<Box<dyn Stamper>>,
    /// The simulator behind the device, for its log.
    pub sim: Option<Sim>,
}

/// Opens one of [`NAMES`].
///
/// # Errors
///
/// The backend is not there.
pub fn open(name: &str) -> Result<Target> {
    match name {
        "host" => {
            Ok(Target { device: Device::host(), stamper: Some(Box::new(HostStamper)), sim: None })
        }
        "sim" => {
            let sim = Sim::new();
            sim.set_pace(Pace::WhenAwaited);
            sim.set_capacity(limits::HELD);
            Ok(Target { device: Device::new(sim.clone()), stamper: None, sim: Some(sim) })
        }
        #[cfg(feature = "cuda")]
        "cuda" => gpu(fencepool::backend::cuda::Cuda::without_cudarc(0)?),
        #[cfg(feature = "hip")]
        "hip" => gpu(fencepool::backend::hip::Hip::new(0)?),
        _ => Err(Error::input(format!("the {name} backend is not in this build"))),
    }
}

#[cfg(any(feature = "cuda", feature = "hip"))]
fn gpu(backend: impl fencepool::backend::Backend) -> Result<Target> {
    let stamper = Box::new(crate::verify::GpuStamper::new(&backend)?);
    Ok(Target { device: Device::new(backend), stamper: Some(stamper), sim: None })
}
