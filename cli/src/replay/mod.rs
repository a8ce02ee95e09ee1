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
use crate::trace::{Names, Op, Row, Trace, slot};
use crate::verify::{GRANULE, Verifier};
use crate::{Error, Result};

/// A pool, a queue for each stream, and the buffers that are live.
pub struct Replay<A: Allocator = Pooled> {
    /// Each with its size.
    buffers: Vec<Option<(A::Buffer, u64)>>,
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
        let applied = self.apply(row, &mut step, names);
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
        let queue = |stream: u32| &self.queues[stream as usize];
        if let Op::Alloc { buffer, size, stream } = row.op {
            let rounded = size.next_multiple_of(GRANULE);
            let refused =
                |error| Error::from(error).context(format_args!("cannot allocate {size} bytes"));
            let (held, address) = self.allocator.alloc(queue(stream), rounded).map_err(refused)?;
            *slot(&mut self.buffers, buffer) = Some((held, rounded));
            (step.address, step.size) = (address, rounded);
            self.live += rounded;
            self.peak_live = self.peak_live.max(self.live);
        }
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
                if let Some((held, _)) = &self.buffers[buffer as usize] {
                    self.allocator.record_use(queue(stream), held);
                }
            }
            Op::Free { buffer, stream } => {
                if let Some((held, size)) = self.buffers[buffer as usize].take() {
                    self.allocator.free(queue(stream), held);
                    self.live -= size;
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
            Op::Alloc { .. } | Op::Skip => {}
        }
        Ok(())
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
        self.gauges().committed.saturating_sub(self.live + self.pool.peek_idle_bytes())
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
