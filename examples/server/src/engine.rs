//! Continuous batching: each step decodes one token for the oldest sequences, by launching a graph.

use cudarc::driver::{DevicePtr, DevicePtrMut};
use fencepool::gpu::{CudaBuffer, CudaQueue, Graph, GraphPool, PinnedBuffer, Staging};
use fencepool::{ErrorKind, Request};

use crate::admission::{Job, Sequence};
use crate::model::{ENTRY, Model, Row};
use crate::prefixes::Prefixes;
use crate::{RUNNING, Result};

/// A graph is captured for each. The largest goes first, so that the others fit in its memory.
const BATCHES: [usize; 4] = [8, 4, 2, 1];
const LARGEST: usize = BATCHES[0];

pub struct Engine<'a> {
    queue: CudaQueue,
    prefixes: &'a Prefixes,
    graphs: Vec<(usize, Graph)>,
    /// The graphs' input and output, each with its twin on the host.
    rows: (CudaBuffer<Row>, PinnedBuffer<Row>),
    tokens: (CudaBuffer<u32>, PinnedBuffer<u32>),
    /// Oldest first.
    pub running: Vec<Sequence>,
}

/// The jobs that left the engine in one step.
#[derive(Default)]
pub struct Left {
    pub finished: Vec<Job>,
    /// They have lost their memory, and have to be admitted again.
    pub preempted: Vec<Job>,
}

impl<'a> Engine<'a> {
    pub fn new(
        queue: CudaQueue,
        staging: &Staging,
        model: &Model,
        prefixes: &'a Prefixes,
    ) -> Result<Self> {
        let rows = queue.alloc_zeros_with(LARGEST, |it| it.tag("graphs"))?;
        let mut tokens = queue.alloc_zeros_with(LARGEST, |it| it.tag("graphs"))?;
        let (memory, mut graphs) = (GraphPool::new(), Vec::new());
        for batch in BATCHES {
            // SAFETY: only `decode` below launches it, with rows that it has filled and declared.
            let work = || unsafe { model.decode(&queue, (&rows, batch), &mut tokens) };
            // SAFETY: no buffer outlives the capture that allocated it.
            let (graph, captured) = unsafe { queue.capture_in(&memory, work) }?;
            captured?;
            graphs.push((batch, graph));
        }
        let rows = (rows, staging.alloc_zeros(LARGEST)?);
        let tokens = (tokens, staging.alloc_zeros(LARGEST)?);
        Ok(Self { queue, prefixes, graphs, rows, tokens, running: Vec::new() })
    }

    pub fn step(&mut self) -> Result<Left> {
        let mut left = Left { preempted: self.grow()?, ..Left::default() };
        self.decode()?;
        for ended in self.running.extract_if(.., |it| it.job.tokens.len() == it.job.len) {
            self.prefixes.keep(&self.queue, &ended.job.tokens, ended.cache)?;
            left.finished.push(ended.job);
        }
        Ok(left)
    }

    /// Gives each cache of the batch room for its last token, at the cost of the youngest sequences.
    fn grow(&mut self) -> Result<Vec<Job>> {
        // Only this thread ends sequences, so it must not wait for more than is on its way.
        let options = |request: Request| request.priority(RUNNING).pending_only(true);
        let (mut at, mut preempted) = (0, Vec::new());
        while let Some(Sequence { job, cache, .. }) =
            self.running.get_mut(at).filter(|_| at < LARGEST)
        {
            match self.queue.resize_with(cache, job.tokens.len() * ENTRY, options) {
                Ok(()) => at += 1,
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    preempted.extend(self.running.pop().map(|youngest| youngest.job));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(preempted)
    }

    fn decode(&mut self) -> Result<()> {
        let (stream, count) = (self.queue.stream(), self.running.len().min(LARGEST));
        let smallest = self.graphs.iter().rfind(|(batch, _)| *batch >= count);
        let Some((_, graph)) = smallest.filter(|_| count > 0) else { return Ok(()) };

        let (mut rows, mut in_use) = ([Row::default(); LARGEST], Vec::new());
        for (row, Sequence { job, adapter, cache }) in rows.iter_mut().zip(&mut self.running) {
            // The graph has only the rows' address. These order it after the prefetch, and keep the
            // memory until it has run.
            let (cache, writing) = cache.device_ptr_mut(stream);
            let (adapter, reading) = adapter.device_ptr(stream);
            in_use.push((writing, reading));
            let last = job.tokens.len() - 1;
            *row = Row { cache, adapter, position: last as u32, token: job.tokens[last] };
        }
        self.rows.1.write(0, &rows)?;
        stream.memcpy_htod(&self.rows.1, &mut self.rows.0)?;
        graph.launch(self.queue.queue())?;
        drop(in_use);

        stream.memcpy_dtoh(&self.tokens.0, &mut self.tokens.1)?;
        for (sequence, token) in self.running.iter_mut().zip(self.tokens.1.to_vec()?) {
            sequence.job.tokens.push(token);
        }
        Ok(())
    }
}
