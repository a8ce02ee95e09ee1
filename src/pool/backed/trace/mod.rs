//! A pool's recording of its own trace.
//!
//! The fast paths know nothing of it. While it is on they are closed, as they are in a closed pool,
//! and each reservation that is handed out is marked to leave a note when it is released.

mod notes;
mod rows;
mod writer;

use std::fmt;
use std::io::Write;
use std::sync::Arc;

pub use notes::Notes;
pub use rows::Recorder;

use super::{Core, Pool, RECORDING};
use crate::sync::shim::Ordering::Relaxed;
use crate::{Error, Result};

/// A trace that a pool is writing. Dropping it ends the trace, as [`finish`](Self::finish) does.
#[must_use = "dropping it ends the recording"]
pub struct Recording(Option<Arc<Core>>);

impl Pool {
    /// Writes what the pool and its queues do from now on to `out`, as a trace that
    /// `fencepool replay` reads. A pool that is not recording pays nothing for this.
    ///
    /// While it records, each allocation takes one lock for the whole pool and may write to `out`,
    /// which is buffered here and must not call this pool. A release still does neither.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the pool is recording already.
    pub fn record_trace(&self, out: impl Write + Send + 'static) -> Result<Recording> {
        let mut recorder = self.core.recorder.lock();
        if recorder.is_some() {
            return Err(Error::invalid("the pool is recording a trace already"));
        }
        *recorder = Some(Box::new(Recorder::new(Box::new(out))));
        self.core.state.fetch_or(RECORDING, Relaxed);
        Ok(Recording(Some(self.core.clone())))
    }
}

impl Recording {
    /// Ends the trace, and flushes it.
    ///
    /// # Errors
    ///
    /// [`Failed`](crate::ErrorKind::Failed) with the first error or panic of the writer. The trace
    /// stops there, and the pool carries on.
    pub fn finish(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        let Some(core) = self.0.take() else { return Ok(()) };
        core.trace(|_| {});
        let mut recorder = core.recorder.lock();
        core.state.fetch_and(!RECORDING, Relaxed);
        let ended = recorder.take();
        drop(recorder);
        ended.map_or(Ok(()), |recorder| recorder.finish())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        _ = self.end();
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").finish_non_exhaustive()
    }
}

impl Core {
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.state.load(Relaxed) & RECORDING != 0
    }

    /// Adds rows to the trace, if there is one, behind those of every release that came before.
    #[inline]
    pub fn trace(&self, add: impl FnOnce(&mut Recorder)) {
        if self.is_recording()
            && let Some(recorder) = &mut *self.recorder.lock()
        {
            self.shards().for_each(|shard| recorder.frees(shard));
            add(recorder);
        }
    }
}
