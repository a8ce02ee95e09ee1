//! Stamps on CUDA and HIP, with no kernel: a fill writes them, and a copy brings them to pinned
//! memory, where a host function compares them.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fencepool::backend::{Backend, Memory, Slab};
use fencepool::{Caching, Error, ErrorKind, Properties, Queue, Result, Timeline};

use super::stamper::{GRANULE, Stamper, Verdict};

/// How much of a buffer is looked at in one go.
const WINDOW: u64 = 4 << 20;

#[derive(Debug)]
pub(crate) struct GpuStamper {
    pinned: Arc<dyn Memory>,
    /// One for each stream, whose own order keeps a copy from overtaking the last comparison.
    windows: RefCell<HashMap<Timeline, Slab>>,
}

impl GpuStamper {
    pub fn new(backend: &impl Backend) -> Result<Self> {
        let pinned = backend.memory(Properties::HOST.with_caching(Caching::Cached))?;
        Ok(Self { pinned, windows: RefCell::default() })
    }

    /// The queue's window, as the device and as the host address it.
    fn window(&self, queue: &Queue) -> Result<(u64, usize)> {
        let slab = match self.windows.borrow_mut().entry(queue.now().timeline()) {
            Entry::Occupied(window) => *window.get(),
            Entry::Vacant(place) => *place.insert(self.pinned.allocate(WINDOW)?),
        };
        let host = slab.host_pointer().map(|host| host.as_ptr().expose_provenance());
        (slab.address().zip(host))
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "pinned memory has no address"))
    }
}

/// The offset and value of the first word that starts a granule and is not `stamp`.
///
/// # Safety
///
/// `len` bytes at `host` are pinned memory that nothing writes meanwhile.
unsafe fn first_other(host: usize, len: u64, stamp: u32) -> Option<(u64, u32)> {
    let word = |offset| {
        // SAFETY: the caller's word, and a slab is aligned to a granule.
        (offset, unsafe { *std::ptr::with_exposed_provenance::<u32>(host + offset as usize) })
    };
    (0..len).step_by(GRANULE as usize).map(word).find(|&(_, word)| word != stamp)
}

impl Stamper for GpuStamper {
    unsafe fn stamp(&self, queue: &Queue, bytes: Range<u64>, stamp: u32) -> Result<()> {
        let words = (bytes.end - bytes.start) as usize / size_of::<u32>();
        // SAFETY: the caller keeps the bytes committed until this has run.
        unsafe { queue.gpu_stream()?.fill(bytes.start, stamp, words) }
    }

    unsafe fn check(
        &self,
        queue: &Queue,
        bytes: Range<u64>,
        stamp: u32,
        verdict: Verdict,
    ) -> Result<()> {
        let (stream, (window, host)) = (queue.gpu_stream()?, self.window(queue)?);
        let (size, found, mut verdict) =
            (bytes.end - bytes.start, Arc::new(OnceLock::new()), Some(verdict));
        for start in (0..size).step_by(WINDOW as usize) {
            let (len, found) = (WINDOW.min(size - start), found.clone());
            let verdict = verdict.take_if(|_| start + len == size);
            let compare = move || {
                // SAFETY: the copy has run, and the next one waits for this function.
                if let Some((offset, word)) = unsafe { first_other(host, len, stamp) } {
                    found.get_or_init(|| (start + offset, word));
                }
                verdict.into_iter().for_each(|verdict| verdict(found.get().copied()));
            };
            // SAFETY: the caller keeps the bytes committed, the window is this stream's alone, and
            // a verdict only stores what it is told.
            unsafe {
                stream.copy(window, bytes.start + start, len as usize)?;
                stream.call_host(compare)?;
            }
        }
        Ok(())
    }

    fn pause(&self, queue: &Queue, time: Duration) -> Result<()> {
        // SAFETY: it calls no driver, and waits for no work.
        unsafe { queue.gpu_stream()?.call_host(move || std::thread::sleep(time)) }
    }
}

impl Drop for GpuStamper {
    fn drop(&mut self) {
        for (_, window) in self.windows.get_mut().drain() {
            // SAFETY: whoever enqueued a check has waited for it, as `Stamper::check` demands.
            let _ = unsafe { self.pinned.release(window) };
        }
    }
}
