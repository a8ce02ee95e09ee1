//! The parts of the `fencepool` command, as a library for its tests and fuzz targets.
//!
//! The command line and the file formats are stable. This Rust interface is not.

pub mod backend;
pub mod command;
mod error;
pub mod explain;
pub mod fit;
pub mod replay;
pub mod report;
mod size;
pub mod trace;
pub mod verify;

pub use error::{Cause, Error, Position, Result};
