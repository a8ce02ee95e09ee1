//! What fencepool's tests, fuzz targets and backends share.

pub mod conformance;
