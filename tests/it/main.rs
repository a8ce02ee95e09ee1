//! The integration tests, in one binary with a module for each subject.

mod accounts;
mod allocations;
mod arena;
mod buffers;
mod card;
mod conformance;
mod enqueued;
mod fair;
mod faults;
mod fitting;
mod footprint;
mod futures;
mod limits;
mod pages;
mod progress;
mod properties;
mod protocol;
mod quarantine;
mod recording;
mod reuse;
mod safe_code;
mod semaphore;
mod simulated;
mod slabs;
mod transient;
mod waking;
