//! The parts of the `fencepool` command, as a library for its tests and fuzz targets.
//!
//! The command line and the file formats are stable. This Rust interface is not.

mod error;
mod size;
pub mod trace;

pub use error::{Cause, Error, Position, Result};
