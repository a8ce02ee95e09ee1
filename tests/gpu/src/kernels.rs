//! The two slow kernels of `race.ptx`.

use std::time::Duration;

use cudarc::driver::{CudaFunction, CudaStream, DevicePtr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use fencepool::backend::cuda::Cuda;

use crate::Result;

/// Small, so that the kernels of different streams run side by side.
const SHAPE: LaunchConfig =
    LaunchConfig { grid_dim: (4, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

pub struct Kernels {
    stamp: CudaFunction,
    check: CudaFunction,
}

#[derive(Clone, Copy, Default)]
pub struct Pattern {
    pub address: u64,
    pub words: u32,
    pub value: u32,
}

impl Kernels {
    /// Runs each once, since the driver may load it only then, and wait for the device to do so.
    pub fn load(cuda: &Cuda) -> Result<Self> {
        let module = cuda.context().load_module(Ptx::from_src(include_str!("race.ptx")))?;
        let kernels =
            Self { stamp: module.load_function("stamp")?, check: module.load_function("check")? };
        let stream = cuda.context().new_stream()?;
        kernels.pause(&stream, Duration::ZERO)?;
        kernels.wrong_words(&stream, Pattern::default())?;
        Ok(kernels)
    }

    /// After `delay` nanoseconds, writes the pattern, or with `errors` adds the words that differ
    /// from it to that counter.
    pub fn launch(
        &self,
        on: &CudaStream,
        pattern: Pattern,
        delay: u32,
        errors: Option<u64>,
    ) -> Result {
        let kernel = if errors.is_some() { &self.check } else { &self.stamp };
        let mut launch = on.launch_builder(kernel);
        launch.arg(&pattern.address).arg(&pattern.words).arg(&pattern.value).arg(&delay);
        if let Some(errors) = &errors {
            launch.arg(errors);
        }
        // SAFETY: these are the kernel's parameters, and each caller keeps the words committed.
        unsafe { launch.launch(SHAPE)? };
        Ok(())
    }

    /// Keeps a stream busy, for four seconds at most.
    pub fn pause(&self, on: &CudaStream, time: Duration) -> Result {
        self.launch(on, Pattern::default(), time.as_nanos().try_into()?, None)
    }

    /// Waits for the stream, and counts the words that differ from the pattern by then.
    pub fn wrong_words(&self, on: &std::sync::Arc<CudaStream>, pattern: Pattern) -> Result<u32> {
        let counter = on.alloc_zeros::<u32>(1)?;
        self.launch(on, pattern, 0, Some(counter.device_ptr(on).0))?;
        let found = on.clone_dtoh(&counter)?;
        on.synchronize()?;
        Ok(found[0])
    }
}
