//! Gets each job its memory, and prefetches for it on a stream of its own while the engine decodes.
//!
//! Its requests have the lowest priority, so waiting for them is all the admission control there is.

use cudarc::driver::DevicePtrMut;
use fencepool::gpu::{CudaBuffer, CudaQueue, Staging};

use crate::Result;
use crate::model::{self, ENTRY, LANES, Model, Row};
use crate::prefixes::Prefixes;

/// A client's request.
#[derive(Clone)]
pub struct Job {
    pub client: u32,
    /// The prompt, which is longer than a prefix, and the reply so far.
    pub tokens: Vec<u32>,
    /// How many there are to be in the end.
    pub len: usize,
}

/// A job with its memory. Its cache holds every token but the last.
pub struct Sequence {
    pub job: Job,
    pub adapter: CudaBuffer<u32>,
    pub cache: CudaBuffer<u32>,
}

pub struct Admission<'a> {
    pub queue: CudaQueue,
    pub staging: &'a Staging,
    pub model: &'a Model,
    pub prefixes: &'a Prefixes,
}

impl Admission<'_> {
    /// Blocks until the job fits beside the headroom, and returns with its work enqueued.
    pub fn admit(&self, job: Job) -> Result<Sequence> {
        let (queue, len) = (&self.queue, job.tokens.len());
        // The small ones first: while this waits, it holds next to nothing that the engine could need.
        let mut adapter = queue.alloc_zeros_with(LANES, |it| it.tag("adapters"))?;
        let mut rows = queue.alloc_zeros_with::<Row>(len, |it| it.tag("rows"))?;
        let mut cache = queue.alloc_growable_with(job.len * ENTRY, |it| it.tag("kv"))?;
        queue.resize(&mut cache, len * ENTRY)?;

        let mut pinned = self.staging.alloc_zeros(LANES)?;
        pinned.write(0, &model::adapter(job.client))?;
        queue.stream().memcpy_htod(&pinned, &mut adapter)?;

        let missing = self.prefixes.fill(queue, &job.tokens, &mut cache)?..len - 1;
        if !missing.is_empty() {
            // The kernel finds the cache through the rows, so this is what tells the pool of the write.
            let (address, _in_use) = cache.device_ptr_mut(queue.stream());
            let mut pinned = self.staging.alloc_zeros(missing.len())?;
            let row =
                |at| Row { cache: address, adapter: 0, position: at as u32, token: job.tokens[at] };
            pinned.write(0, &missing.clone().map(row).collect::<Vec<_>>())?;
            queue.stream().memcpy_htod(&pinned, &mut rows)?;
            // SAFETY: each position is below `len`, and the cache is declared for writing.
            unsafe { self.model.append(queue, &rows, missing.len()) }?;
        }

        // The engine's stream then waits for this job's prefetch, and not for those of later ones.
        adapter.end_uses()?;
        cache.end_uses()?;
        Ok(Sequence { job, adapter, cache })
    }
}
