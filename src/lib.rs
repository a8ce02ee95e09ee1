#![cfg_attr(feature = "std", doc = include_str!("../README.md"))]
#![cfg_attr(not(feature = "std"), doc = "The static profile of fencepool: see [`arena`].")]
// loom needs `std`, also where it runs the static profile's code.
#![cfg_attr(not(any(feature = "std", loom)), no_std)]
#![warn(clippy::disallowed_types)]
#![cfg_attr(any(loom, shuttle, fuzzing), allow(missing_docs, missing_debug_implementations))]
// With no allocator there is nowhere to box an error, and only the full profile uses all of the core.
#![cfg_attr(not(feature = "std"), allow(clippy::result_large_err, dead_code))]

pub mod arena;
#[cfg(feature = "std")]
pub mod backend;
#[cfg(feature = "std")]
mod buffer;
mod error;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub mod gpu;
mod pool;
mod properties;
#[cfg(feature = "std")]
mod queue;
mod range;
mod sync;
mod timeline;
mod tuning;

pub use error::{Error, ErrorKind, Result, Shortage};
pub use pool::{Capabilities, DeviceWait, Outcome, Request, Reservation, Resume, Stats};
pub use properties::{Access, Caching, Properties, Usage, Visibility};
pub use sync::{Deadline, FreeList, Lock, Notification, Platform, Token};
pub use timeline::{Frontier, Point, Timeline};
#[cfg(feature = "std")]
pub use {
    buffer::{Buffer, Growable, Handle, Resolved},
    pool::{
        Contents, Device, Footprint, Member, MemberStats, Pool, PoolBuilder, Recording, SlabPolicy,
    },
    queue::{Enqueue, Event, Queue},
    sync::Os,
    timeline::semaphore::{Callback, Compatibility, Semaphore, Timepoint, Timepoints, Wait},
};

/// Runs the manual's examples as tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/buffers.md")]
    struct Buffers;
    #[doc = include_str!("../docs/kernel.md")]
    struct Kernel;
    #[doc = include_str!("../docs/mapping.md")]
    struct Mapping;
    #[doc = include_str!("../docs/pools.md")]
    struct Pools;
    #[doc = include_str!("../docs/semaphores.md")]
    struct Semaphores;
    #[doc = include_str!("../docs/static.md")]
    struct Static;
}

/// The layers under the public API, for the models and the fuzz targets. No build that ships has it.
#[cfg(any(loom, shuttle, fuzzing))]
#[doc(hidden)]
pub mod internals {
    #[cfg(loom)]
    pub use crate::pool::shelving::*;
    #[cfg(all(loom, feature = "std"))]
    pub use crate::pool::{Against, Door, Veto};
    #[cfg(shuttle)]
    pub use crate::queue::conflicts;
    pub use crate::sync::*;
    pub use crate::timeline::*;

    /// A notification whose count of signals starts at `signals`.
    #[cfg(feature = "std")]
    pub fn notification_at(signals: u32) -> Notification<Os> {
        Notification::starting_at(signals)
    }

    /// How many signals have found an observer, which is how a pool's line tells one round from the next.
    #[cfg(feature = "std")]
    pub fn count(notification: &Notification<Os>) -> u32 {
        notification.count()
    }

    /// The loop that every blocking call runs.
    #[cfg(feature = "std")]
    pub fn wait_until<T>(
        notification: &Notification<Os>,
        deadline: Deadline,
        check: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        notification.wait_until(deadline, check)
    }
}
