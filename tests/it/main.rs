//! The integration tests, in one binary with a module for each subject.

mod allocations;
mod arena;
mod conformance;
mod faults;
mod fitting;
mod properties;
mod reuse;
mod semaphore;
mod simulated;
mod waking;
