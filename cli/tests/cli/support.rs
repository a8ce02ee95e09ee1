//! Helpers that several modules share.

use std::io::Write;
use std::path::{Path, PathBuf};

use fencepool_cli::trace::{self, Op};

pub const HEADER: &str = "op,id,size,stream\n";

pub fn sample_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

pub fn sample(name: &str) -> Vec<u8> {
    std::fs::read(sample_path(name)).unwrap()
}

pub fn ops(bytes: impl AsRef<[u8]>) -> Vec<Op> {
    trace::parse(bytes.as_ref()).unwrap().into_iter().map(|row| row.op).collect()
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes.as_ref()).unwrap();
    packer.finish().unwrap()
}
