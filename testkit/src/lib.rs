//! What fencepool's tests, fuzz targets and backends share.

pub mod conformance;
pub mod drive;
pub mod op;
pub mod oracle;
#[cfg(target_os = "linux")]
pub mod signals;
