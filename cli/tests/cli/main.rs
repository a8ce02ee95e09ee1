//! Tests of the `fencepool` command and of its parts, in one binary.
//!
//! Those that need Chromium or a terminal are ignored here, and run by `./tasks report`.

mod command;
mod device_log;
mod formats;
mod messy;
mod refusals;
mod report;
mod support;
mod verify;
