//! Tests of the `fencepool` command and of its parts, in one binary.
//!
//! Those that need Chromium or a terminal are ignored here, and run by `./tasks report`.

mod command;
mod device_log;
mod docs;
mod drivers;
mod explain;
mod fit;
mod formats;
mod limits;
mod messy;
mod recording;
mod refusals;
mod report;
mod snapshots;
mod streaming;
mod support;
mod torch;
mod verify;
