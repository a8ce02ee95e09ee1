//! Which of three causes made a request fail.

use crate::trace::{Failure, Holding};

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// All that was free would not have been enough.
    Live,
    /// Enough was free only with what was pending, or cached on other streams.
    Streams,
    /// Enough was free for its own stream, in pieces that PyTorch could not use.
    Fragmentation,
    /// The file does not say what was free, or the driver alone had enough for a new segment.
    Unknown,
}

impl Reason {
    /// As in the JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Streams => "streams",
            Self::Fragmentation => "fragmentation",
            Self::Unknown => "unknown",
        }
    }
}

/// The bytes that no tensor used when a request failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// What the driver had left.
    pub device: u64,
    /// Free in the segments of the request's stream.
    pub own: u64,
    /// The largest piece of that.
    pub largest: u64,
    /// Freed, and waiting for a stream's work.
    pub pending: u64,
    /// Free in other streams' segments.
    pub others: u64,
    /// Idle in private pools, and so not free.
    pub private: u64,
}

impl Room {
    pub(super) fn at(failure: &Failure, streams: &[Holding]) -> Option<Self> {
        let mut room = Self { device: failure.device_free?, ..Self::default() };
        for holding in streams {
            if holding.stream == failure.stream {
                (room.own, room.largest) = (holding.free(), holding.largest_free);
            } else {
                room.others += holding.free();
            }
            room.pending += holding.pending;
            room.private += holding.private;
        }
        Some(room)
    }

    /// All that an ideal allocator could have used.
    pub fn total(&self) -> u64 {
        self.device.saturating_add(self.own + self.pending + self.others)
    }

    /// Whether the request would have fitted only with what private pools left idle.
    pub(super) fn lost_to_private(&self, requested: u64) -> bool {
        self.total() < requested && self.total().saturating_add(self.private) >= requested
    }

    /// Whether one piece, the driver's or the stream's own, was as large as the request.
    pub(super) fn has_piece(&self, requested: u64) -> bool {
        self.device.max(self.largest) >= requested
    }

    pub(super) fn judge(&self, requested: u64) -> Reason {
        if self.device >= segment_for(requested) {
            Reason::Unknown
        } else if self.device.saturating_add(self.own) >= requested {
            Reason::Fragmentation
        } else if self.total() >= requested {
            Reason::Streams
        } else {
            Reason::Live
        }
    }
}

/// What PyTorch, with its default settings, asks the driver for.
pub(super) fn segment_for(requested: u64) -> u64 {
    const MIB: u64 = 1 << 20;
    match requested {
        ..=MIB => 2 * MIB,
        _ if requested < 10 * MIB => 20 * MIB,
        _ => requested.checked_next_multiple_of(2 * MIB).unwrap_or(u64::MAX),
    }
}
