//! The memory of a graph, or of several that never run at once.
//!
//! It takes *chunks* from the pool, and cuts *pieces* from them: the buffers that a capture
//! allocates. A piece may span chunks that lie side by side, and keeps those alive.
//!
//! Dropping a piece takes no lock. This keeps a handle of each, and takes back those that have no
//! other whenever the capture allocates or forks.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::holes::Holes;
use crate::pool::Core;
use crate::queue::Track;
use crate::sync::shim::{Mutex, MutexGuard};
use crate::{Buffer, Error, Footprint, Frontier, Pool, Properties, Queue, Request, Result};

/// Orders a launch on the given queue. Returns whether later launches need it too.
type Prelude = Box<dyn Fn(&Queue) -> Result<bool> + Send + Sync>;

/// What has to run before each launch.
#[derive(Default)]
pub struct Preludes(Mutex<Vec<Prelude>>);

impl Preludes {
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub fn push(&self, prelude: impl Fn(&Queue) -> Result<bool> + Send + Sync + 'static) {
        self.0.lock().push(Box::new(prelude));
    }

    pub fn run(&self, queue: &Queue) -> Result<()> {
        let mut result = Ok(());
        self.0.lock().retain(|prelude| {
            prelude(queue).unwrap_or_else(|error| {
                result = Err(error);
                true
            })
        });
        result
    }
}

#[derive(Default)]
pub struct Private {
    /// Those of the pieces, which any of the graphs may write.
    pub preludes: Preludes,
    arena: Mutex<Arena>,
}

#[derive(Default)]
pub struct Arena {
    /// The queue that launches the graphs.
    queue: Option<Weak<Track>>,
    regions: Vec<Region>,
    pieces: HashMap<usize, Piece>,
    /// What the graphs of announced captures use besides.
    pub borrowed: Vec<Buffer>,
}

/// The chunks in one slab that were taken for one kind of request.
struct Region {
    kind: Kind,
    slab: Range<u64>,
    is_paged: bool,
    /// By first address, each with its end.
    chunks: BTreeMap<u64, (u64, Buffer)>,
    holes: Holes,
}

struct Piece {
    buffer: Buffer,
    region: usize,
    end: u64,
    /// The capture that is under way made it.
    is_new: bool,
}

/// Requests share memory only if they are of one kind.
#[derive(Clone)]
pub struct Kind {
    pool: Weak<Core>,
    properties: Properties,
    is_dedicated: bool,
    /// No work touches the memory before the graph does.
    is_idle: bool,
}

impl Kind {
    pub fn new(pool: &Pool, request: &Request, is_idle: bool) -> Self {
        let pool = Arc::downgrade(&pool.core);
        Self { pool, properties: request.properties, is_dedicated: request.dedicated, is_idle }
    }

    fn is(&self, other: &Self) -> bool {
        let rest = |it: &Self| (it.properties, it.is_dedicated, it.is_idle);
        self.pool.ptr_eq(&other.pool) && rest(self) == rest(other)
    }
}

pub struct Want {
    pub kind: Kind,
    pub len: u64,
    pub footprint: Footprint,
}

/// What a run lacks to serve a request.
pub struct Gap {
    run: Range<u64>,
    pub size: u64,
    /// Memory that the pool has yet to commit could lie beside the run.
    pub can_grow: bool,
}

impl Gap {
    pub fn is_filled_by(&self, chunk: &Buffer) -> bool {
        chunk.address() == self.run.end || extent(chunk).end == self.run.start
    }
}

fn extent(chunk: &Buffer) -> Range<u64> {
    chunk.address()..chunk.address() + chunk.allocation_size()
}

/// An address would not do: transient buffers have none.
pub fn identity(buffer: &Buffer) -> usize {
    Arc::as_ptr(buffer.shared()).addr()
}

impl Private {
    pub fn lock(&self) -> MutexGuard<'_, Arena> {
        self.arena.lock()
    }

    /// One queue launches all the graphs, which is what keeps them from running at once.
    pub fn belong_to(&self, queue: &Queue) -> Result<()> {
        match self.lock().queue.get_or_insert_with(|| queue.identity()).ptr_eq(&queue.identity()) {
            true => Ok(()),
            false => Err(Error::invalid(
                "graphs that share memory are captured on one queue, so that they never run at \
                 once: give this queue a `GraphPool` of its own",
            )),
        }
    }

    /// Opens all that is free to a new capture on `queue`, which first waits for whoever used it.
    pub fn restart(&self, queue: &Queue) {
        let arena = &mut *self.lock();
        arena.take_back(|touched| {
            let mut points = touched.points().iter();
            points.all(|&point| queue.order_after(point).is_ok()).then(Frontier::new)
        });
        arena.pieces.values_mut().for_each(|piece| piece.is_new = false);
        arena.regions.iter_mut().for_each(|region| region.holes.settle());
    }

    pub fn bytes(&self) -> u64 {
        self.lock().chunks().map(Buffer::len).sum()
    }
}

impl Arena {
    fn chunks(&self) -> impl Iterator<Item = &Buffer> {
        self.regions.iter().flat_map(|region| region.chunks.values().map(|(_, chunk)| chunk))
    }

    /// The chunks and the pieces.
    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.chunks().chain(self.pieces.values().map(|piece| &piece.buffer))
    }

    /// Whether the capture that is under way allocated `buffer`.
    pub fn has_made(&self, buffer: &Buffer) -> bool {
        self.pieces.get(&identity(buffer)).is_some_and(|piece| piece.is_new)
    }

    /// Frees the pieces that have been dropped. `death` is given all that touches one, and returns its
    /// death frontier in the capture, or `None` if the graph is not ordered after that.
    pub fn take_back(&mut self, mut death: impl FnMut(Frontier) -> Option<Frontier>) {
        self.pieces.retain(|_, Piece { buffer, region, end, .. }| {
            let is_dropped = buffer.is_last_handle();
            let Some(death) = is_dropped.then(|| death(buffer.touched())).flatten() else {
                return true;
            };
            self.regions[*region].holes.insert(buffer.address()..*end, death);
            false
        });
    }

    /// Cuts a piece from the smallest run that fits, for a branch that is ordered after `known`.
    pub fn cut(
        &mut self,
        queue: &Queue,
        known: &Frontier,
        want: &Want,
    ) -> Result<Buffer, Option<Gap>> {
        let regions = self.regions.iter().enumerate().filter(|(_, it)| it.kind.is(&want.kind));
        let runs =
            regions.flat_map(|(at, it)| it.holes.runs(known).into_iter().map(move |run| (at, run)));
        let Footprint { size, alignment, .. } = want.footprint;
        let place = |run: &Range<u64>| {
            let start = run.start.next_multiple_of(alignment);
            start..start + size
        };
        let (fits, short): (Vec<_>, Vec<_>) = runs.partition(|(_, run)| place(run).end <= run.end);
        if let Some((region, run)) = fits.into_iter().min_by_key(|(_, run)| run.end - run.start) {
            let mut place = place(&run);
            if want.kind.is_dedicated {
                place.end = run.end;
            }
            return Ok(self.cut_at(queue, (region, place), want.len));
        }
        let gaps = short.into_iter().filter_map(|(region, run)| {
            let (region, size) = (&self.regions[region], place(&run).end - run.end);
            region.has_room_beside(&run, size).then_some(Gap {
                run,
                size,
                can_grow: region.is_paged,
            })
        });
        Err(gaps.min_by_key(|gap| gap.size))
    }

    /// Makes `chunk` a hole that dies at `death`. Returns where that is.
    pub fn add(&mut self, kind: &Kind, chunk: Buffer, death: Frontier) -> (usize, Range<u64>) {
        let (place, (slab, is_paged)) = (extent(&chunk), chunk.surroundings());
        let known = self.regions.iter().position(|it| it.slab == slab && it.kind.is(kind));
        let at = known.unwrap_or_else(|| {
            let (chunks, holes) = Default::default();
            self.regions.push(Region { kind: kind.clone(), slab, is_paged, chunks, holes });
            self.regions.len() - 1
        });
        self.regions[at].holes.insert(place.clone(), death);
        self.regions[at].chunks.insert(place.start, (place.end, chunk));
        (at, place)
    }

    /// `place` is free, and `queue` is ordered after its death.
    pub fn cut_at(&mut self, queue: &Queue, (at, place): (usize, Range<u64>), len: u64) -> Buffer {
        let region = &mut self.regions[at];
        region.holes.remove(&place);
        let below = region.chunks.range(..place.end).rev().map(|(_, chunk)| chunk);
        let chunks = below.take_while(|(end, _)| *end > place.start).map(|(_, it)| it.clone());
        // SAFETY: the chunks cover the place, which no other piece has. Earlier pieces there were
        // used by work that the queue is ordered after, in the graph and outside it.
        let buffer = unsafe {
            Buffer::part_of(chunks.collect(), (place.start, len), queue.now(), queue.slot)
        };
        let piece = Piece { buffer: buffer.clone(), region: at, end: place.end, is_new: true };
        self.pieces.insert(identity(&buffer), piece);
        buffer
    }
}

impl Region {
    /// Whether `size` bytes on one side of `run` are in the slab, and in no chunk.
    fn has_room_beside(&self, run: &Range<u64>, size: u64) -> bool {
        [run.end..run.end + size, run.start.saturating_sub(size)..run.start].into_iter().any(|it| {
            let last = self.chunks.range(..it.end).next_back();
            self.slab.start <= it.start
                && it.end <= self.slab.end
                && last.is_none_or(|(_, (end, _))| *end <= it.start)
        })
    }
}
