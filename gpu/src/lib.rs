//! Runs the examples of docs/gpu.md as tests.

#[cfg(doctest)]
#[doc = include_str!("../../docs/gpu.md")]
struct GpuManual;
