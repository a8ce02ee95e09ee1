//! One stream uploads batches and another sums them, with 256 MiB passing through 32 MiB.
//!
//! The loop has no events, and no ring of buffers. The budget is what holds the uploads back.

use std::error::Error;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use fencepool::backend::cuda::Cuda;
use fencepool::gpu::CudaQueue;
use fencepool::{Device, Pool};

const BUDGET: u64 = 32 << 20;
const BATCHES: u32 = 64;
const LEN: u32 = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let cuda = Cuda::new(0)?;
    let module = cuda.context().load_module(Ptx::from_src(include_str!("axpy.ptx")))?;
    let axpy = module.load_function("axpy")?;
    let pool = Pool::builder(&Device::new(cuda)).budget(BUDGET).build()?;
    let (upload, compute) = (CudaQueue::new(&pool)?, CudaQueue::new(&pool)?);

    let mut sum = compute.alloc_zeros::<f32>(LEN as usize)?;
    for number in 1..=BATCHES {
        // At the budget, the upload waits on the device for the kernel that had the memory.
        let batch = upload.clone_htod(&vec![number as f32; LEN as usize])?;
        let mut launch = compute.stream().launch_builder(&axpy);
        // `on` orders the kernel after the upload, and the memory's next owner after the kernel.
        launch.arg(sum.on_mut(&compute)?).arg(batch.on(&compute)?).arg(&1.0f32).arg(&LEN);
        // SAFETY: these are the kernel's parameters, and both arrays have `LEN` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(LEN)) }?;
    }

    let expected = (BATCHES * (BATCHES + 1) / 2) as f32;
    assert!(compute.stream().clone_dtoh(&sum)?.iter().all(|&value| value == expected));
    let peak = pool.stats().peak_committed_bytes;
    println!("{BATCHES} batches of 4 MiB were summed in {} MiB", peak >> 20);
    assert!(peak <= BUDGET);
    Ok(())
}
