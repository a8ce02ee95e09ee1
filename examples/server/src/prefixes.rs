//! The KV caches of prompts' common beginnings. They stay only while nothing else needs the memory.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fencepool::gpu::{CudaBuffer, CudaQueue};

use crate::Result;
use crate::model::ENTRY;

/// The tokens of a prefix.
pub const PREFIX: usize = 32;

/// The pool's pressure callback takes the lock, so nothing allocates while it holds that.
#[derive(Default)]
pub struct Prefixes(Mutex<State>);

#[derive(Default)]
struct State {
    /// Least recently used first.
    entries: VecDeque<(Vec<u32>, CudaBuffer<u32>)>,
    counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub hits: u64,
    pub evictions: u64,
}

impl Prefixes {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the beginning of a cache whose sequence has ended.
    pub fn keep(
        &self,
        queue: &CudaQueue,
        tokens: &[u32],
        mut cache: CudaBuffer<u32>,
    ) -> Result<()> {
        queue.resize(&mut cache, PREFIX * ENTRY)?;
        cache.end_uses()?;
        let (prefix, mut state) = (&tokens[..PREFIX], self.lock());
        state.entries.retain(|(other, _)| other != prefix);
        state.entries.push_back((prefix.to_vec(), cache));
        drop(state);
        // A request that went to sleep with nothing to evict has to ask again.
        queue.queue().pool().notification().signal();
        Ok(())
    }

    /// Enqueues copying what is kept of `tokens` to `cache`, and returns how many tokens that is.
    pub fn fill(
        &self,
        queue: &CudaQueue,
        tokens: &[u32],
        cache: &mut CudaBuffer<u32>,
    ) -> Result<usize> {
        let mut state = self.lock();
        let at = state.entries.iter().position(|(prefix, _)| tokens.starts_with(prefix));
        let Some(entry) = at.and_then(|at| state.entries.remove(at)) else { return Ok(0) };
        queue.stream().memcpy_dtod(&entry.1, cache)?;
        state.entries.push_back(entry);
        state.counts.hits += 1;
        Ok(PREFIX)
    }

    /// A copy from the entry may still be queued. The pool reuses the memory only after that.
    pub fn evict_one(&self) {
        let mut state = self.lock();
        if state.entries.pop_front().is_some() {
            state.counts.evictions += 1;
        }
    }

    pub fn counts(&self) -> Counts {
        self.lock().counts
    }
}
