//! `--verify`: streams stamp their buffers and check the stamps, at uneven speeds.
//!
//! The allocating stream stamps a buffer, and checks it at that row. At the free, it is checked by
//! each stream that may touch it and that the trace orders after the stamp. Streams fall behind at
//! random, so memory that changes hands too early is stamped again under a stream that still has
//! to check it.

#[cfg(any(feature = "cuda", feature = "hip"))]
mod gpu;
mod host;
mod order;
mod stamper;

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fencepool::Queue;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub(crate) use gpu::GpuStamper;
pub(crate) use host::HostStamper;
use order::Order;
pub use stamper::{GRANULE, Stamper, Verdict};

use crate::error::quoted;
use crate::trace::{Names, Op, Row, slot};
use crate::{Cause, Error, Result};

/// Checks that may be in flight. The host then holds back, which bounds memory.
const IN_FLIGHT: usize = 1 << 13;

#[derive(Debug, Default)]
struct Stamped {
    bytes: Range<u64>,
    row: u64,
    stream: u32,
    users: Vec<u32>,
}

#[derive(Debug)]
pub(crate) struct Verifier {
    stamper: Box<dyn Stamper>,
    order: Order,
    buffers: Vec<Stamped>,
    /// The first fault found. Each check in flight holds a reference.
    fault: Arc<OnceLock<Error>>,
    dice: fastrand::Rng,
    pub checks: u64,
}

impl Verifier {
    pub fn new(stamper: Box<dyn Stamper>) -> Self {
        let dice = fastrand::Rng::with_seed(0);
        Self {
            stamper,
            order: Order::default(),
            buffers: Vec::new(),
            fault: Arc::default(),
            dice,
            checks: 0,
        }
    }

    /// Enqueues the work of row `number`: after an allocation of `bytes`, and before any other.
    pub fn touch(
        &mut self,
        row: &Row,
        number: u64,
        bytes: Range<u64>,
        queues: &[Queue],
        names: &Names,
    ) -> Result<()> {
        let (buffer, streams) = match row.op {
            Op::Alloc { buffer, stream, .. } | Op::Hold { buffer, stream, .. } => {
                if !bytes.is_empty() {
                    self.dawdle(&queues[stream as usize], stream)?;
                    // SAFETY: the pool has just handed these bytes to this queue.
                    unsafe {
                        self.stamper.stamp(&queues[stream as usize], bytes.clone(), number as u32)
                    }?;
                }
                *slot(&mut self.buffers, buffer) =
                    Stamped { bytes, row: number, stream, users: Vec::new() };
                (buffer, vec![stream])
            }
            Op::Private { buffer, .. } => {
                *slot(&mut self.buffers, buffer) = Stamped::default();
                return Ok(());
            }
            Op::Use { buffer, stream } => {
                self.buffers[buffer as usize].add_user(stream);
                return Ok(());
            }
            Op::Free { buffer, stream } => {
                self.buffers[buffer as usize].add_user(stream);
                (buffer, std::mem::take(&mut self.buffers[buffer as usize].users))
            }
            op => {
                self.order.apply(op, number);
                return Ok(());
            }
        };
        for stream in streams {
            let stamped = &self.buffers[buffer as usize];
            if !stamped.bytes.is_empty() && self.order.follows(stream, stamped.stream, stamped.row)
            {
                self.check(row, buffer, stream, &queues[stream as usize], names)?;
            }
        }
        self.outcome()
    }

    /// The first fault that a check has found so far.
    pub fn outcome(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    fn check(
        &mut self,
        row: &Row,
        buffer: u32,
        stream: u32,
        queue: &Queue,
        names: &Names,
    ) -> Result<()> {
        while Arc::strong_count(&self.fault) > IN_FLIGHT {
            std::thread::sleep(Duration::from_millis(1));
            // A GPU that has faulted never ends its checks, and says so only when it is called.
            self.stamper.pause(queue, Duration::ZERO)?;
        }
        self.dawdle(queue, stream)?;
        let Stamped { bytes, row: born, .. } = &self.buffers[buffer as usize];
        let (fault, position, stamp) = (self.fault.clone(), row.position, *born as u32);
        let (buffer, stream) =
            (names.buffer(buffer).into_owned(), names.stream(stream).into_owned());
        let verdict = Box::new(move |found: Option<(u64, u32)>| {
            let Some((offset, word)) = found else { return };
            let (buffer, stream) = (quoted(buffer.as_bytes()), quoted(stream.as_bytes()));
            let message = format!(
                "verification failed: stream {stream} found stamp {word} at offset {offset} of buffer {buffer}, \
                 which row {stamp} had stamped with its number"
            );
            fault.get_or_init(|| Error::new(Cause::Corruption, message).at(position));
        });
        self.checks += 1;
        // SAFETY: the buffer is live, and the pool knows that this queue may touch it.
        Ok(unsafe { self.stamper.check(queue, bytes.clone(), stamp, verdict) }?)
    }

    /// Pauses are long and frequent at first, so that a short trace is tried too, and rare later,
    /// so that a long one ends. Which streams are the slow ones keeps changing.
    fn dawdle(&mut self, queue: &Queue, stream: u32) -> Result<()> {
        let slow = (self.checks / 256 + u64::from(stream)).is_multiple_of(2);
        let (one_in, longest) = match (self.checks, slow) {
            (..64, _) => (2, 4000),
            (_, true) => (16, 400),
            (_, false) => (256, 400),
        };
        if self.dice.u32(..one_in) == 0 {
            self.stamper.pause(queue, Duration::from_micros(self.dice.u64(..longest)))?;
        }
        Ok(())
    }
}

impl Stamped {
    fn add_user(&mut self, stream: u32) {
        if !self.users.contains(&stream) {
            self.users.push(stream);
        }
    }
}
