//! Launches a kernel through cudarc, on buffers from a pool.

use std::error::Error;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use fencepool::backend::cuda::Cuda;
use fencepool::gpu::CudaQueue;
use fencepool::{Device, Pool};

fn main() -> Result<(), Box<dyn Error>> {
    // Without a driver this is an error, where cudarc's own `CudaContext::new` would panic.
    let cuda = Cuda::new(0)?;
    let module = cuda.context().load_module(Ptx::from_src(include_str!("axpy.ptx")))?;
    let axpy = module.load_function("axpy")?;
    let stream = cuda.context().default_stream();

    let pool = Pool::builder(&Device::new(cuda)).budget(64 << 20).build()?;
    let queue = CudaQueue::on(&pool, stream.clone())?;
    let x = queue.clone_htod(&[1.0f32, 2.0, 3.0, 4.0])?;
    let mut y = queue.alloc_zeros::<f32>(4)?;

    let (a, n) = (10.0f32, 4u32);
    let mut launch = stream.launch_builder(&axpy);
    launch.arg(y.on_mut(&queue)?).arg(x.on(&queue)?).arg(&a).arg(&n);
    // SAFETY: these are the kernel's parameters, and both arrays have `n` elements.
    unsafe { launch.launch(LaunchConfig::for_num_elems(n)) }?;
    // The kernel may not have started, and this does not wait for it.
    drop(x);

    let y = stream.clone_dtoh(&y)?;
    println!("y = {y:?}");
    assert_eq!(y, [10.0, 20.0, 30.0, 40.0]);
    Ok(())
}
