//! Tests of the `fencepool` command and of its parts, in one binary.
//!
//! Those that need Chromium or a terminal are ignored here, and run by `./tasks report`.

mod command;
mod device_log;
mod docs;
mod drivers;
mod fit;
mod formats;
mod messy;
mod recording;
mod refusals;
mod report;
mod streaming;
mod support;
mod verify;
