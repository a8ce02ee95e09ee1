//! Every threshold of the heap and the pool, each with its reason. None bears on safety or progress.

/// What every address and size of a backed pool is a multiple of: the alignment that CUDA promises.
pub const GRANULE: u64 = 256;

/// How many scalars a queue's cache holds. Operators free them in short bursts.
pub const CACHED: usize = 7;

/// From this size up, a fair fit wastes enough memory to make the best one worth looking for.
pub const LARGE: u64 = 1 << 20;

/// How many extents of one bin a search for the best fit looks at. A bin spans 3% of a size, so more
/// would gain little.
pub const GLANCE: usize = 8;

/// How many runs that fit a large request weighs for each holder. The second catches a first that
/// turns out to be part of a much larger run.
pub const CANDIDATES: usize = 2;

/// How far a glance follows a run of fragments each way, and how many holes a plan weighs. It bounds
/// the time of a search that need not be exact.
pub const RUN: usize = 16;

/// A place that wastes no more than this fraction of a request is taken with no look at the other
/// holders. It is the width of a bin.
pub const CLOSE: u64 = 32;

/// A queue becomes the resident when it has made `STREAK` requests in a row, and one more for each
/// `VISITS_PER_REQUEST` fragments that the last change of resident cost. A side stream that allocates
/// a buffer or two between the main stream's then never does, and changes take constant time when
/// amortised.
pub const STREAK: u64 = 4;
pub const VISITS_PER_REQUEST: u64 = 8;

/// A heap keeps the bins of this many queues that have nothing, so that a stream which drains at
/// every step does not set them up again. Each costs a search a few nanoseconds.
pub const IDLE_QUEUES: usize = 64;

#[cfg(feature = "std")]
pub use backed::*;

#[cfg(feature = "std")]
mod backed {
    use core::time::Duration;

    use crate::sync::shim::FULL_SIZE;

    /// A heap's slabs are multiples of this, unless a policy says otherwise: a GPU's page.
    pub const USUAL_SLAB: u64 = 2 << 20;

    /// The size of a virtual range, unless the budget is small or the request larger. Address space
    /// is nearly free, and a request cannot span two ranges.
    pub const VIRTUAL_RANGE: u64 = 64 << 30;

    /// A range is this many times a small budget, which leaves room for the holes that trims make.
    pub const RANGES_IN_BUDGETS: u64 = 8;

    /// Under a budget, requests below this size share pages of their own. Scattered among large ones,
    /// each could keep a whole page from going back to the driver.
    pub const SMALL: u64 = 64 << 10;

    /// That costs up to a page, so it takes a budget of this many.
    pub const PAGES_TO_SPARE_ONE: u64 = 64;

    /// The shards that the queues of a default heap spread over when they contend. A power of two.
    /// Each may come to hold as much memory as its queues need alone. Models have no use for them.
    pub const SPREAD: u32 = if FULL_SIZE { 4 } else { 1 };

    /// A queue moves to the next shard when queues have met at this one's lock `COLLISIONS` times
    /// within `COLLISION_WINDOW` allocations. That takes two threads that each allocate about once a
    /// microsecond, so a program that launches kernels in between never pays the memory.
    pub const COLLISIONS: u32 = 64;
    pub const COLLISION_WINDOW: u64 = 4096;

    /// Nothing tells a pool when another library or process frees memory, so a request that the driver
    /// has refused asks again after the first of these times, and then twice as late up to the last.
    pub const DRIVER_RETRY: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(256)];

    /// How long a future that has been woken keeps the others in line from being woken too. It need
    /// never be polled, so this is the most that it delays them.
    pub const POLL_GRACE: Duration = Duration::from_millis(20);

    /// A typed buffer tells this many uses of its parts apart. Each new use looks at them all, so beyond
    /// that it keeps one range of reads and one of writes for each stream.
    #[cfg(any(feature = "cuda", shuttle))]
    pub const USES_APART: usize = 128;

    /// A fixed pool counts its free blocks this far to decide whom to wake, and then wakes anybody.
    pub const BLOCKS_COUNTED: u32 = 64;
}
