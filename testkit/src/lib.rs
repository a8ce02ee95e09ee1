//! What fencepool's tests, fuzz targets and backends share.

pub mod conformance;
pub mod drive;
pub mod op;
pub mod oracle;
mod setup;
#[cfg(target_os = "linux")]
pub mod signals;
