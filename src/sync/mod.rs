//! The kernel: a futex notification, lock-free lists, and what they need from the platform.

#[cfg(feature = "std")]
pub mod dispatcher;
mod free_list;
mod inbox;
mod indices;
mod locked;
mod notification;
#[cfg(feature = "std")]
mod os;
#[cfg(feature = "std")]
mod pins;
mod platform;
#[cfg(feature = "std")]
mod published;
#[cfg(feature = "std")]
mod registry;
#[cfg(feature = "std")]
mod segments;
pub mod shim;
#[cfg(feature = "std")]
mod sleepers;
#[cfg(all(test, feature = "std", not(loom)))]
mod tests;
#[cfg(any(feature = "cuda", feature = "hip", loom, test))]
mod visits;

pub use free_list::TaggedStack;
pub use inbox::Inbox;
pub use indices::FreeList;
pub use locked::Locked;
pub use notification::{Notification, Token};
#[cfg(feature = "std")]
pub use os::Os;
#[cfg(feature = "std")]
pub use pins::Pins;
pub use platform::{Deadline, Lock, Platform};
#[cfg(feature = "std")]
pub use segments::Segments;
#[cfg(any(feature = "cuda", feature = "hip", loom, test))]
pub use visits::Visits;
#[cfg(feature = "std")]
pub use {
    dispatcher::Job,
    published::{Published, pin},
    registry::Registry,
    sleepers::Sleepers,
};
