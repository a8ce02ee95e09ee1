//! Runs [operations](crate::op) on the library, and tells the [oracle](crate::oracle) what happens.
//!
//! Each function panics if a promise is broken. Only [`buffers`] has threads, and so may sleep.

mod arena;
mod audit;
mod buffers;
mod device;
mod epochs;
mod frontiers;
mod judge;
mod memory;
mod semaphores;
mod sleepers;
pub mod verdict;
mod world;

pub use arena::arena;
pub use audit::check_accounts;
pub use buffers::buffers;
pub use frontiers::frontiers;
pub use judge::Judged;
pub use world::{Summary, pool};

/// The place that a number names, among `count`.
pub fn pick(number: u8, count: usize) -> Option<usize> {
    usize::from(number).checked_rem(count)
}

/// Removes what a number names.
pub fn take<T>(number: u8, from: &mut Vec<T>) -> Option<T> {
    pick(number, from.len()).map(|at| from.swap_remove(at))
}
