//! The pool protocol, the heap and the fixed pool that both profiles share, and the pool that a
//! backend feeds.

#[cfg(feature = "std")]
mod backed;
mod death;
mod fixed;
mod heap;
mod request;
mod reservation;
mod stats;

#[cfg(feature = "std")]
pub use backed::*;
pub use death::{Death, Flat};
#[cfg(feature = "std")]
use fixed::Points;
#[cfg(loom)]
pub use fixed::shelving;
pub use fixed::{Block, Epochs, Fixed, Taken, check_block, check_count};
pub use heap::{Cells, Heap, Lookup};
pub use request::{DeviceWait, LARGEST_ALIGNMENT, Outcome, Request, Resume};
pub use request::{check_alignment, classify};
pub use reservation::{Reservation, Source};
pub use stats::{Capabilities, Outcomes, Stats, Survey};
