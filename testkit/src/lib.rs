//! What fencepool's tests, fuzz targets and backends share.

pub mod conformance;
#[cfg(target_os = "linux")]
pub mod signals;
