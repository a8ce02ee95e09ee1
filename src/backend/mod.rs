//! What a pool needs from a driver, and the drivers that ship with the crate.
//!
//! A backend is thin. It obtains [`Memory`], and it orders work with a [`Stream`] and its
//! [`Marker`]s. Reuse and the budget are decided above it. The GPU backends keep what is particular
//! to a driver: their caches of events, the polling of streams, and the rules of a capture.

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub(crate) mod gpu;
#[cfg(feature = "hip")]
pub mod hip;
pub(crate) mod host;
mod memory;
pub mod sim;
mod stream;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub use memory::{Memory, Slab, Unfinished};
pub use stream::{Completion, Marker, Stream};

use crate::{Properties, Result};

/// One device of one driver.
///
/// # Safety
///
/// Pools hand out memory on the word of the objects that a backend returns, so each must keep the
/// contract of its own trait.
pub unsafe trait Backend: Any + Debug + Send + Sync {
    /// The kind of memory that best serves `wanted`.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no such memory.
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>>;

    /// Creates a stream that runs independently of every other.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    fn stream(&self) -> Result<Arc<dyn Stream>>;
}
