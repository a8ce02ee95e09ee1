//! One capture: what it keeps, and the order of its branches.
//!
//! Each queue in the capture is a *branch*, with a timeline that only this capture knows: its place in
//! the list. An edge from a branch closes that branch's epoch, as an event does outside a graph.
//!
//! Each edge is also a wait between the two queues themselves. So a branch that is ordered after a
//! piece's death is also ordered after what touched the memory outside the graph, and the queue that
//! launches the graph is ordered after what any branch waited for.

use std::collections::HashSet;
use std::sync::Arc;

use super::private::{Arena, Gap, Preludes, Private, Want, identity};
use crate::backend::gpu::{Executable, GpuStream};
use crate::sync::shim::Mutex;
use crate::timeline::{Progress, Slot, Table};
use crate::{Buffer, Error, Frontier, Point, Queue, Result, Timeline};

const ENDED: Error = Error::invalid("the capture ended while another thread was adding to it");

/// Who began a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Queue,
    /// Other code, which said so. It also says when the graph has gone.
    Announced,
    /// Other code, which did not. The driver says when the graph has gone.
    Foreign,
}

pub struct Session {
    pub origin: Origin,
    pub private: Arc<Private>,
    /// Those of the buffers that the graph borrows.
    pub preludes: Arc<Preludes>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The first began the capture. There are none once it has ended.
    branches: Vec<Branch>,
    borrowed: Vec<Buffer>,
    /// Which allocations those are.
    identities: HashSet<usize>,
}

struct Branch {
    /// A point of its queue.
    since: Point,
    slot: &'static Slot,
    /// `None` if other code began the capture, since a driver's callback may then drop this.
    stream: Option<Arc<GpuStream>>,
    /// What it is ordered after in the graph, with its own open epoch.
    known: Frontier,
}

impl Branch {
    fn new(place: usize, queue: &Queue, origin: Origin) -> Self {
        let stream = queue.captures.stream.clone().filter(|_| origin == Origin::Queue);
        let known = Timeline(place as u32).at(1).into();
        Self { since: queue.now(), slot: queue.slot, stream, known }
    }

    /// The point that covers its queue's work outside the graph.
    fn outside(&self) -> Point {
        self.since.timeline().at(self.slot.until_now(self.since.epoch()))
    }
}

impl State {
    /// The branch of the queue that has `timeline` at present.
    fn branch(&self, timeline: Timeline) -> Option<usize> {
        let has =
            |it: &Branch| it.since.timeline() == timeline && it.slot.is_tenant(it.since.epoch());
        self.branches.iter().position(has)
    }

    fn now(&self, branch: usize) -> Point {
        let timeline = Timeline(branch as u32);
        timeline.at(self.branches.get(branch).map_or(0, |it| it.known.epoch(timeline)))
    }

    /// A piece that has been dropped dies in the open epoch of each branch that has used it.
    fn take_back(&self, arena: &mut Arena) {
        arena.take_back(|touched| {
            let mut death = Frontier::new();
            for &point in touched.points() {
                match self.branch(point.timeline()) {
                    Some(branch) => death.insert(self.now(branch)),
                    None if Table.is_complete(point) => {}
                    None => return None,
                }
            }
            Some(death)
        });
    }

    /// What `queue` frees now dies at this. One that has left the capture frees to nobody.
    fn death_on(&self, queue: &Queue) -> Frontier {
        let nobody = Timeline(self.branches.len() as u32).at(u64::MAX);
        self.branch(queue.timeline).map_or(nobody, |branch| self.now(branch)).into()
    }
}

impl Session {
    pub(super) fn new(origin: Origin, queue: &Queue, private: Arc<Private>) -> Arc<Self> {
        let state = State { branches: vec![Branch::new(0, queue, origin)], ..State::default() };
        Arc::new(Self { origin, private, preludes: Arc::default(), state: Mutex::new(state) })
    }

    /// A second handle would keep a piece from reuse, so it keeps only what it did not allocate.
    pub(super) fn keep(&self, buffer: Buffer) {
        let state = &mut *self.state.lock();
        if !buffer.is_empty()
            && !self.private.lock().has_made(&buffer)
            && state.identities.insert(identity(&buffer))
        {
            state.borrowed.push(buffer);
        }
    }

    pub(super) fn cut(&self, queue: &Queue, want: &Want) -> Result<Buffer, Option<Gap>> {
        let (state, mut arena) = (self.state.lock(), self.private.lock());
        state.take_back(&mut arena);
        let branch = state.branch(queue.timeline).ok_or(None)?;
        arena.cut(queue, &state.branches[branch].known, want)
    }

    /// `queue` has just allocated `chunk`.
    pub(super) fn add(&self, queue: &Queue, want: &Want, chunk: Buffer) {
        let state = self.state.lock();
        self.private.lock().add(&want.kind, chunk, state.death_on(queue));
    }

    /// The same for a chunk that is all one piece.
    pub(super) fn add_and_cut(&self, queue: &Queue, want: &Want, chunk: Buffer) -> Buffer {
        let mut arena = self.private.lock();
        let place = arena.add(&want.kind, chunk, Frontier::new());
        arena.cut_at(queue, place, want.len)
    }

    /// The point in the graph that covers what `queue` has added so far.
    pub fn now(&self, queue: &Queue) -> Result<Point> {
        let state = self.state.lock();
        state.branch(queue.timeline).map(|branch| state.now(branch)).ok_or(ENDED)
    }

    /// The same for the branch that has an earlier point.
    #[cfg(feature = "cuda")]
    pub fn until_now(&self, since: Point) -> Point {
        self.state.lock().now(since.timeline().0 as usize)
    }

    /// Orders what `queue` adds from now on after a point in the graph. If it is not in the capture
    /// yet, it becomes a branch.
    pub fn follow(&self, queue: &Queue, point: Point) -> Result<()> {
        let state = &mut *self.state.lock();
        let (from, to) = (point.timeline().0 as usize, state.branch(queue.timeline));
        let earlier = state.branches.get(from).ok_or(ENDED)?;
        if to.is_some_and(|to| state.branches[to].known.dominates(&point.into())) {
            return Ok(());
        }
        // Before the epoch closes, so that the edge brings what has been dropped within reach.
        state.take_back(&mut self.private.lock());
        let (stream, source) = (queue.gpu_stream()?, earlier.stream.as_deref().ok_or(ENDED)?);
        stream.check_fork(source, to.is_some())?;
        queue.order_after(earlier.outside())?;
        let known = earlier.known.clone();
        let to = match to {
            Some(to) => stream.follow_in_graph(source).map(|()| to)?,
            None => {
                stream.fork_from(source)?;
                state.branches.push(Branch::new(state.branches.len(), queue, self.origin));
                state.branches.len() - 1
            }
        };
        state.branches[to].known.join(&known);
        let closed = state.now(from);
        state.branches[from].known.insert(closed.timeline().at(closed.epoch() + 1));
        Ok(())
    }

    /// The same after all that `other` has added.
    pub fn join(self: &Arc<Self>, queue: &Queue, other: &Queue) -> Result<()> {
        let point = self.now(other)?;
        if queue.own_capture().is_some() {
            return self.follow(queue, point);
        }
        // Held meanwhile, so that no call finds the stream in the capture and the queue not.
        let mut latest = queue.captures.latest.lock();
        self.follow(queue, point).map(|()| *latest = (None, Arc::downgrade(self)))
    }

    /// Joins every branch into `queue`, which began the capture, and ends it. Returns the graph and
    /// what it borrows.
    pub fn end(&self, queue: &Queue) -> Result<(Executable, Vec<Buffer>)> {
        let state = &mut *self.state.lock();
        let State { branches, borrowed, .. } = std::mem::take(state);
        let forks = branches.get(1..).ok_or(ENDED)?;
        let joined = forks.iter().try_for_each(|fork| queue.order_after(fork.outside()));
        if !forks.is_empty() {
            // What a fork touches, it touches in this queue's launches.
            let arena = self.private.lock();
            let all = arena.buffers().chain(&borrowed);
            all.for_each(|buffer| buffer.shared().uses().add_user(queue.now()));
        }
        let streams: Vec<_> = forks.iter().filter_map(|fork| fork.stream.as_deref()).collect();
        match queue.gpu_stream()?.end_capture(&streams) {
            Ok(made) => Ok((joined.and(made)?, borrowed)),
            Err(error) => {
                branches.iter().for_each(|it| it.slot.fail(it.outside().epoch(), error.clone()));
                // Whoever ended the capture has a graph, and may launch it at any time.
                std::mem::forget((self.private.clone(), borrowed));
                Err(error)
            }
        }
    }

    /// Ends an announcement. What its graphs borrow then lasts as long as their private memory.
    pub fn end_announcement(&self, queue: &Queue) {
        queue.captures.stream.iter().for_each(|stream| stream.end_announcement());
        let borrowed = std::mem::take(&mut *self.state.lock()).borrowed;
        self.private.lock().borrowed.extend(borrowed);
    }
}
