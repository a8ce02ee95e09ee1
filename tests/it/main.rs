//! The integration tests, in one binary with a module for each subject.

mod allocations;
mod arena;
mod conformance;
mod faults;
mod fitting;
mod futures;
mod properties;
mod recording;
mod reuse;
mod semaphore;
mod simulated;
mod transient;
mod waking;
