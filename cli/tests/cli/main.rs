//! Tests of the `fencepool` command and of its parts, in one binary.

mod formats;
mod messy;
mod refusals;
mod support;
