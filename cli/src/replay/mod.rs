//! The replay: each row becomes one call to the library, with no look-ahead and no policy.

mod allocator;
mod figures;
mod log;

use std::fmt;
use std::io::Write;

pub use allocator::{Allocator, Pooled};
use fencepool::backend::sim::Sim;
use fencepool::{Deadline, Event, Pool, Queue, Stats};
pub use figures::{Figures, Gauges, Step};
use log::Log;

use crate::backend::Target;
use crate::size::Bytes;
use crate::trace::{Names, Op, Row, Trace, limits, slot};
use crate::verify::{GRANULE, Verifier};
use crate::{Cause, Error, Result};

/// What a replay keeps of a buffer. See [`Op::Hold`] for why the two sizes may differ.
struct Slot<B> {
    memory: Option<B>,
    live: u64,
    held: u64,
}

/// A pool, a queue for each stream, and the buffers that are live.
pub struct Replay<A: Allocator = Pooled> {
    buffers: Vec<Option<Slot<A::Buffer>>>,
    events: Vec<Option<Event>>,
    allocator: A,
    queues: Vec<Queue>,
    pool: Pool,
    sim: Option<Sim>,
    log: Option<Log>,
    verifier: Option<Verifier>,
    rows: u64,
    live: u64,
    peak_live: u64,
    /// Bytes taken from the pool.
    held: u64,
    peak_held: u64,
    /// The trace's waits so far; and those with the pool's, when the host last waited for all.
    waits: u64,
    settled_waits: u64,
}

impl Replay {
    /// Builds a pool with the library's defaults.
    ///
    /// # Errors
    ///
    /// The backend's, or it has no bytes to verify.
    pub fn new(target: Target, budget: Option<u64>, verify: bool) -> Result<Self> {
        Self::with_allocator(Pooled, target, budget, verify)
    }
}

impl<A: Allocator> Replay<A> {
    /// As [`new`](Replay::new), with another allocator on the same queues.
    ///
    /// # Errors
    ///
    /// As for [`new`](Replay::new).
    pub fn with_allocator(
        allocator: A,
        target: Target,
        budget: Option<u64>,
        verify: bool,
    ) -> Result<Self> {
        let no_bytes = || Error::input("--verify needs a backend with real memory, such as host");
        let verifier =
            verify.then(|| target.stamper.map(Verifier::new).ok_or_else(no_bytes)).transpose()?;
        let builder = Pool::builder(&target.device);
        let pool = match budget {
            Some(bytes) => builder.budget(bytes).build(),
            None => builder.build(),
        }?;
        Ok(Self {
            buffers: Vec::new(),
            events: Vec::new(),
            allocator,
            queues: Vec::new(),
            pool,
            sim: target.sim,
            log: None,
            verifier,
            rows: 0,
            live: 0,
            peak_live: 0,
            held: 0,
            peak_held: 0,
            waits: 0,
            settled_waits: 0,
        })
    }

    /// Writes the device log from here on. Only `sim` has one.
    ///
    /// # Errors
    ///
    /// Those of `out`.
    pub fn log_to(&mut self, out: Box<dyn Write>) -> Result<()> {
        self.log = self.sim.as_ref().map(|sim| Log::start(out, &sim.take_log())).transpose()?;
        Ok(())
    }

    /// Replays the rest of `trace`, and shows each row to `watch`.
    ///
    /// # Errors
    ///
    /// The first of: a malformed row, an allocation that cannot be served, a failed check.
    pub fn run(
        &mut self,
        trace: &mut Trace<'_>,
        mut watch: impl FnMut(&Self, &Step, &Names),
    ) -> Result<()> {
        while let Some(row) = trace.next_row()? {
            let step = self.step(&row, trace.names())?;
            watch(self, &step, trace.names());
        }
        self.log.as_mut().map_or(Ok(()), Log::flush)?;
        match &self.verifier {
            Some(verifier) => self.sync_all().and_then(|()| verifier.outcome()),
            None => Ok(()),
        }
    }

    /// Replays one row. Rows come in the order that a [`Trace`] gave them.
    pub(crate) fn step(&mut self, row: &Row, names: &Names) -> Result<Step> {
        let mut step = Step { number: self.rows + 1, op: row.op, address: 0, size: 0 };
        let applied = self.apply(row, &mut step, names).and_then(|()| self.check_order(row.op));
        match (&self.sim, &mut self.log) {
            (Some(sim), Some(log)) => log.row(&step, &sim.take_log(), names)?,
            // Unread, the calls would pile up.
            (Some(sim), None) if step.number.is_multiple_of(64) => drop(sim.take_log()),
            _ => {}
        }
        applied.map_err(|error| error.at(row.position))?;
        self.rows = step.number;
        Ok(step)
    }

    fn apply(&mut self, row: &Row, step: &mut Step, names: &Names) -> Result<()> {
        while row.op.stream().is_some_and(|stream| stream as usize >= self.queues.len()) {
            self.queues.push(self.pool.queue()?);
        }
        match row.op {
            Op::Alloc { buffer, size, stream } | Op::Hold { buffer, size, stream } => {
                let refused =
                    |error: Error| error.context(format_args!("cannot allocate {size} bytes"));
                let (memory, address, held) = self.alloc(stream, size).map_err(refused)?;
                (step.address, step.size) = (address, held);
                let live = if matches!(row.op, Op::Hold { .. }) { 0 } else { held };
                self.keep(buffer, Slot { memory: Some(memory), live, held });
            }
            Op::Private { buffer, size, .. } => {
                self.keep(
                    buffer,
                    Slot { memory: None, live: size.next_multiple_of(GRANULE), held: 0 },
                );
            }
            _ => {}
        }
        let queue = |stream: u32| &self.queues[stream as usize];
        if let Some(verifier) = &mut self.verifier {
            verifier.touch(
                row,
                step.number,
                step.address..step.address + step.size,
                &self.queues,
                names,
            )?;
        }
        match row.op {
            Op::Use { buffer, stream } => {
                if let Some(Slot { memory: Some(memory), .. }) = &self.buffers[buffer as usize] {
                    self.allocator.record_use(queue(stream), memory);
                }
            }
            Op::Free { buffer, stream } => {
                if let Some(Slot { memory, live, held }) = self.buffers[buffer as usize].take() {
                    memory
                        .into_iter()
                        .for_each(|memory| self.allocator.free(queue(stream), memory));
                    self.live -= live;
                    self.held -= held;
                }
            }
            Op::Record { event, stream } => {
                *slot(&mut self.events, event) = Some(queue(stream).record()?)
            }
            Op::Wait { event, stream } => {
                self.events[event as usize]
                    .iter()
                    .try_for_each(|event| queue(stream).wait(event))?;
            }
            Op::Sync { stream: Some(stream) } => queue(stream).synchronize(Deadline::NEVER)?,
            Op::Sync { stream: None } => self.sync_all()?,
            Op::Alloc { .. } | Op::Hold { .. } | Op::Private { .. } | Op::Skip => {}
        }
        Ok(())
    }

    /// Returns the buffer, its address and its rounded size.
    #[inline]
    fn alloc(&mut self, stream: u32, size: u64) -> Result<(A::Buffer, u64, u64)> {
        if size > limits::HELD - self.held {
            let limit = Bytes(limits::HELD);
            let message = format!("the replay would hold more than its limit of {limit}");
            return Err(Error::new(Cause::NoRoom, message));
        }
        let size = size.next_multiple_of(GRANULE);
        let (memory, address) = self.allocator.alloc(&self.queues[stream as usize], size)?;
        Ok((memory, address, size))
    }

    #[inline]
    fn keep(&mut self, buffer: u32, kept: Slot<A::Buffer>) {
        self.live += kept.live;
        self.held += kept.held;
        self.peak_live = self.peak_live.max(self.live);
        self.peak_held = self.peak_held.max(self.held);
        *slot(&mut self.buffers, buffer) = Some(kept);
    }

    /// Holds a replay to [`limits::ORDER`].
    #[inline]
    fn check_order(&mut self, op: Op) -> Result<()> {
        if self.queues.len() <= limits::MANY_STREAMS || self.sim.is_none() {
            return Ok(());
        }
        self.waits += u64::from(matches!(op, Op::Wait { .. }));
        let (streams, waits) = (self.queues.len() as u64, self.waits + self.gauges().waits);
        if op == (Op::Sync { stream: None }) {
            self.settled_waits = waits;
        }
        match waits - self.settled_waits {
            waits if streams * waits > limits::ORDER => Err(Error::input(format!(
                "{streams} streams times {waits} pending waits is past the limit of {} on sim: \
                 use fewer streams, or sync them all more often",
                limits::ORDER
            ))),
            _ => Ok(()),
        }
    }

    fn sync_all(&self) -> Result<()> {
        Ok(self.queues.iter().try_for_each(|queue| queue.synchronize(Deadline::NEVER))?)
    }

    /// The totals so far.
    pub fn figures(&self) -> Figures {
        let stats = self.pool.stats();
        Figures {
            operations: self.rows,
            peak_live: self.peak_live,
            peak_held: self.peak_held,
            peak_committed: stats.peak_committed_bytes,
            commits: stats.commits,
            decommits: stats.decommits,
            events: stats.events,
            waits: stats.waits,
            stalls: stats.stalls,
            checks: self.verifier.as_ref().map_or(0, |verifier| verifier.checks),
        }
    }

    /// The state now. `Pool::stats` would merge free ranges, and so change where later buffers go.
    pub fn gauges(&self) -> Gauges {
        let Stats { committed_bytes: committed, waits, stalls, .. } = self.pool.peek_counters();
        Gauges { live: self.live, committed, waits, stalls }
    }

    /// Bytes freed, and not known to have completed. It costs more than [`gauges`](Self::gauges).
    pub fn pending(&self) -> u64 {
        self.gauges().committed.saturating_sub(self.held + self.pool.peek_idle_bytes())
    }
}

impl<A: Allocator> Drop for Replay<A> {
    fn drop(&mut self) {
        // After an error, a check may be in flight that the pool has not been told of.
        for queue in self.queues.iter().filter(|_| self.verifier.is_some()) {
            let _ = queue.synchronize(Deadline::NEVER);
        }
        // Newest first, so that the next replay's queues get their timelines in the same order.
        // The pool breaks ties by them, and `fit` has to agree with `replay`.
        while self.queues.pop().is_some() {}
    }
}

impl<A: Allocator> fmt::Debug for Replay<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("rows", &self.rows).finish_non_exhaustive()
    }
}
