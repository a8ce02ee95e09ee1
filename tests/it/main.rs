//! The integration tests, in one binary with a module for each subject.

mod arena;
mod conformance;
