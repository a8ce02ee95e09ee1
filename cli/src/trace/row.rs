//! What every reader produces.

use std::fmt;

use super::account::Account;
use crate::Position;

/// One operation. Buffers, streams and events are small numbers, handed out from 0 in order of
/// first use. A buffer's number is used again after its free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are described above")]
pub enum Op {
    /// Allocate `size` bytes, as the file gives them, on a stream that touches them now.
    Alloc { buffer: u32, size: u64, stream: u32 },
    /// Allocate a segment of a private pool. It takes memory, and does not count as live.
    Hold { buffer: u32, size: u64, stream: u32 },
    /// A buffer in such a segment. It counts as live, and takes no more memory.
    Private { buffer: u32, size: u64, stream: u32 },
    /// The stream may touch the buffer until it is freed.
    Use { buffer: u32, stream: u32 },
    /// Free the buffer in the stream's order.
    Free { buffer: u32, stream: u32 },
    /// Record the event, in place of any earlier recording.
    Record { event: u32, stream: u32 },
    /// The stream waits for the event, which has been recorded.
    Wait { event: u32, stream: u32 },
    /// The host waits for one stream, or for all.
    Sync { stream: Option<u32> },
    /// A row about a buffer from before the recording began.
    Skip,
}

impl Op {
    /// The buffer that the row brings into being.
    pub fn allocated(self) -> Option<u32> {
        match self {
            Self::Alloc { buffer, .. }
            | Self::Hold { buffer, .. }
            | Self::Private { buffer, .. } => Some(buffer),
            _ => None,
        }
    }

    /// The stream that the row names.
    pub fn stream(self) -> Option<u32> {
        match self {
            Self::Alloc { stream, .. }
            | Self::Hold { stream, .. }
            | Self::Private { stream, .. }
            | Self::Use { stream, .. }
            | Self::Free { stream, .. }
            | Self::Record { stream, .. }
            | Self::Wait { stream, .. } => Some(stream),
            Self::Sync { stream } => stream,
            Self::Skip => None,
        }
    }
}

/// An operation, and where the file has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// What to do.
    pub op: Op,
    /// For messages.
    pub position: Position,
}

/// The formats that are recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Our CSV: `op,id,size,stream`.
    Native,
    /// minimalloc's CSV: `id,lower,upper,size`.
    Intervals,
    /// The pickle from `torch.cuda.memory._dump_snapshot`.
    Snapshot,
    /// The JSON from PyTorch's profiler.
    Profiler,
    /// RMM's CSV log: `Thread,Time,Action,Pointer,Size,Stream`.
    Rmm,
    /// The page of PyTorch's viewer. Once it is open, it is a [`Snapshot`](Self::Snapshot).
    Viewer,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "fencepool trace",
            Self::Intervals => "minimalloc table",
            Self::Snapshot => "PyTorch snapshot",
            Self::Profiler => "PyTorch profile",
            Self::Rmm => "RMM log",
            Self::Viewer => "PyTorch viewer page",
        })
    }
}

/// What a file says beside its rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notes {
    /// Frees of buffers from before the recording began.
    pub unmatched_frees: u64,
    /// Addresses that were allocated again with no free between. The replay frees them first.
    pub missing_frees: u64,
    /// The most that the file's own allocator held.
    pub reserved: Option<u64>,
    /// The device whose events are the rows, in a format that has devices.
    pub device: Option<String>,
    /// The last row, where it is incomplete and has been left out.
    pub cut_short: Option<Position>,
    /// The program's own run, in a format that some allocator recorded.
    pub account: Option<Account>,
}

/// The entry for a buffer, stream or event in a table that grows as their numbers do.
#[inline]
pub(crate) fn slot<T: Default>(table: &mut Vec<T>, number: u32) -> &mut T {
    let at = number as usize;
    if at >= table.len() {
        table.resize_with(at + 1, T::default);
    }
    &mut table[at]
}
