//! Timelines, the frontiers over them, and how far each has got.

mod frontier;
#[cfg(feature = "std")]
mod known;
#[cfg(feature = "std")]
mod marker;
mod progress;
mod reach;
#[cfg(feature = "std")]
pub mod semaphore;
#[cfg(feature = "std")]
mod slot;
#[cfg(feature = "std")]
mod table;
#[cfg(all(test, feature = "std", not(loom)))]
mod tests;

pub use frontier::{Frontier, Point, Timeline};
#[cfg(feature = "std")]
pub use known::Known;
#[cfg(feature = "std")]
pub use marker::{Closed, Completion, Marker};
pub use progress::{Completed, Progress};
pub use reach::Reach;
#[cfg(feature = "std")]
pub use slot::{Driver, Slot, Tally};
#[cfg(feature = "std")]
pub use table::{Kind, Table};
