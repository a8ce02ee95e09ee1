//! The one error type.

use core::fmt;
#[cfg(feature = "std")]
use std::sync::Arc;

use crate::timeline::Frontier;

/// The result of every call that can fail.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// What went wrong, sorted by what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, and nothing has changed. Fix the call.
    Invalid,
    /// The request could not be served even by an empty pool. Ask for less, or raise the limit.
    TooLarge,
    /// The deadline passed. Try again later; after an allocation, see [`Error::shortage`].
    TimedOut,
    /// The driver has no room, or a request that waits only for pending work has none left to wait
    /// for. Release something.
    OutOfMemory,
    /// The request cannot fit beside the memory that failed timelines may still touch. Use another
    /// pool, or `recover` the timeline of an [`arena`](crate::arena) pool.
    Quarantined,
    /// The driver or a timeline failed. Work that depends on it is lost.
    Failed,
    /// The pool is closed.
    Closed,
    /// The backend cannot do this.
    Unsupported,
    /// The driver's library, or the device, is not there.
    Unavailable,
    /// The wait was cancelled. Nothing else has changed.
    Cancelled,
}

/// Why a call failed. [`kind`](Self::kind) says what to do next, and the text names the cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    cause: Cause,
}

#[derive(Clone, Debug)]
enum Cause {
    Fixed(&'static str),
    /// A size, and the limit that the text names.
    Limit(u64, &'static &'static str, u64),
    #[cfg(feature = "std")]
    Text(Arc<str>),
    #[cfg(feature = "std")]
    Shortage(Arc<Shortage>),
    #[cfg(not(feature = "std"))]
    Shortage(Shortage),
}

/// The state of a pool when a request found no room.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shortage {
    /// The bytes asked for.
    pub size: u64,
    /// Whether the budget was in the way. Otherwise the pool or the driver was exhausted, unless the
    /// text says that the request was kept in line, or that the pool was closing.
    pub over_budget: bool,
    /// Bytes in live reservations.
    pub live_bytes: u64,
    /// Bytes released, but still waiting for a timeline.
    pub pending_bytes: u64,
    /// The timelines that those bytes wait for, each with an epoch that has not completed.
    pub pending_on: Frontier,
    /// The largest free range, pending or not.
    pub largest_free: u64,
    /// The budget, if there is one.
    pub budget: Option<u64>,
    /// The part of the budget that is kept for higher priorities than the request's.
    pub headroom: u64,
    /// The tags that have live bytes, in alphabetical order.
    #[cfg(feature = "std")]
    pub live_by_tag: Vec<(&'static str, u64)>,
    pub(crate) subject: Subject,
}

/// What a [`Shortage`] held up.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "std"), allow(dead_code))]
pub(crate) enum Subject {
    /// A request that looked for room.
    Request,
    /// One that was not let look.
    RequestInLine,
    Close,
}

impl Error {
    /// An error for a backend to return, or to fail a timeline with.
    #[cfg(feature = "std")]
    pub fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self { kind, cause: Cause::Text(cause.to_string().into()) }
    }

    pub(crate) const fn fixed(kind: ErrorKind, cause: &'static str) -> Self {
        Self { kind, cause: Cause::Fixed(cause) }
    }

    pub(crate) const fn invalid(cause: &'static str) -> Self {
        Self::fixed(ErrorKind::Invalid, cause)
    }

    pub(crate) const fn too_large(size: u64, name: &'static &'static str, limit: u64) -> Self {
        Self { kind: ErrorKind::TooLarge, cause: Cause::Limit(size, name, limit) }
    }

    pub(crate) const fn quarantined(size: u64, room: u64) -> Self {
        let name = &"the room beside quarantined memory";
        Self { kind: ErrorKind::Quarantined, cause: Cause::Limit(size, name, room) }
    }

    pub(crate) fn short(kind: ErrorKind, shortage: Shortage) -> Self {
        #[cfg(feature = "std")]
        let shortage = Arc::new(shortage);
        Self { kind, cause: Cause::Shortage(shortage) }
    }

    /// What to do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Where the memory was, if a blocked request gave up.
    pub fn shortage(&self) -> Option<&Shortage> {
        match &self.cause {
            Cause::Shortage(shortage) => Some(shortage),
            _ => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Fixed(text) => f.write_str(text),
            Cause::Limit(size, name, limit) => {
                write!(f, "the request takes {size} bytes, but {name} is {limit} bytes")
            }
            #[cfg(feature = "std")]
            Cause::Text(text) => f.write_str(text),
            Cause::Shortage(shortage) if self.kind == ErrorKind::TimedOut => {
                write!(f, "timed out: {shortage}")
            }
            Cause::Shortage(shortage) => write!(f, "no pending work can make room: {shortage}"),
        }
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.over_budget { "over budget" } else { "exhausted" };
        match self.subject {
            Subject::Request => write!(f, "{state} for {} bytes", self.size),
            Subject::RequestInLine => write!(
                f,
                "the request for {} bytes is in line behind a blocked one, which has a higher \
                 priority or came first to a fair pool",
                self.size
            ),
            Subject::Close => f.write_str("the pool cannot close before all its memory is back"),
        }?;
        write!(f, ", with {} live", self.live_bytes)?;
        write!(f, " and {} pending", self.pending_bytes)?;
        for (at, point) in self.pending_on.points().iter().enumerate() {
            write!(f, "{} {}", if at == 0 { " on" } else { "," }, point.timeline())?;
        }
        write!(f, "; the largest free range is {} bytes", self.largest_free)?;
        match self.budget {
            Some(budget) => write!(f, ", and the budget {budget}"),
            None => f.write_str(", and there is no budget"),
        }?;
        if self.headroom != 0 {
            write!(f, ", of which {} is headroom for higher priorities", self.headroom)?;
        }
        #[cfg(feature = "std")]
        for (at, (tag, bytes)) in self.live_by_tag.iter().enumerate() {
            write!(f, "{} {tag} {bytes}", if at == 0 { "; live by tag:" } else { "," })?;
        }
        Ok(())
    }
}

impl core::error::Error for Error {}

/// With a second conversion in every build, no caller's `?` can infer its type from there being only
/// one, and so stop compiling when a feature or a release adds another.
impl From<core::convert::Infallible> for Error {
    fn from(never: core::convert::Infallible) -> Self {
        match never {}
    }
}
