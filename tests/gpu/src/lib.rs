//! What the GPU script and the tests share. It also runs the examples of docs/gpu.md and
//! docs/cudarc.md as tests.

mod probe;

pub use probe::OnQueue;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/gpu.md")]
struct GpuManual;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/cudarc.md")]
struct GpuManualForCudarc;
