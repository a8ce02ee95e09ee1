//! A range allocator on plain vectors, with timelines that a test moves.

use std::cell::Cell;
use std::rc::Rc;

use super::super::{
    Bins, Claim, Holder, Node, Ranges, SENTINELS, Search, Store, Want, Watch, Work,
};
use crate::timeline::{Completed, Frontier, Point, Reach, Timeline};

pub const UNIT: u64 = 256;
pub const BASE: u64 = 1 << 32;

pub struct Plain {
    nodes: Vec<Node>,
    deaths: Vec<Frontier>,
    bins: Vec<Bins<[u32; 32]>>,
    watches: Vec<Watch>,
    /// Timelines below this are queues.
    queues: u32,
    most_nodes: usize,
    /// Counts reads of nodes, which is what a search takes time for.
    pub reads: Cell<u64>,
}

impl Store for Plain {
    type Row = [u32; 32];

    fn node(&self, index: u32) -> &Node {
        self.reads.set(self.reads.get() + 1);
        &self.nodes[index as usize]
    }

    fn node_mut(&mut self, index: u32) -> &mut Node {
        &mut self.nodes[index as usize]
    }

    fn node_count(&self) -> u32 {
        self.nodes.len() as u32
    }

    fn add_node(&mut self) -> Option<u32> {
        if self.nodes.len() == self.most_nodes {
            return None;
        }
        self.nodes.push(Node::BLANK);
        self.deaths.push(Frontier::new());
        Some(self.node_count() - 1)
    }

    fn death<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R {
        read(&self.deaths[index as usize])
    }

    fn replace_death(&mut self, index: u32, death: Frontier) -> Frontier {
        std::mem::replace(&mut self.deaths[index as usize], death)
    }

    fn bins(&self) -> &[Bins<Self::Row>] {
        &self.bins
    }

    fn bins_mut(&mut self) -> &mut [Bins<Self::Row>] {
        &mut self.bins
    }

    fn watches(&self) -> &[Watch] {
        &self.watches
    }

    fn watches_mut(&mut self) -> &mut [Watch] {
        &mut self.watches
    }

    fn watch_of(&self, timeline: Timeline) -> Option<usize> {
        self.watches.iter().position(|watch| watch.timeline == timeline)
    }

    fn add_watch(&mut self, mut watch: Watch) {
        if watch.timeline.0 < self.queues {
            watch.holder = Holder(Holder::FIRST_QUEUE.0 + watch.timeline.0 as u16);
        }
        self.watches.push(watch);
    }

    fn remove_watch(&mut self, at: usize) -> bool {
        self.watches.swap_remove(at);
        true
    }
}

pub fn at(timeline: u32, epoch: u64) -> Point {
    Timeline(timeline).at(epoch)
}

pub fn units(count: u64) -> Want {
    Want { size: count * UNIT, alignment: UNIT }
}

/// A size, and the frontier that it is freed at, if it is.
pub type Piece<'a> = (u64, Option<&'a [Point]>);

pub const WALL: Piece<'_> = (1, None);

pub fn idle(size: u64) -> Piece<'static> {
    (size, Some(&[]))
}

pub struct Rig {
    pub ranges: Ranges<Plain>,
    pub progress: Rc<[Completed; Timeline::OWN as usize]>,
}

impl Rig {
    /// One slab of so many units.
    pub fn new(size: u64, queues: u32) -> Self {
        let store = Plain {
            nodes: vec![Node::BLANK; SENTINELS],
            deaths: vec![Frontier::new(); SENTINELS],
            bins: vec![Bins::default(); usize::from(Holder::FIRST_QUEUE.0) + queues as usize],
            watches: Vec::new(),
            queues,
            most_nodes: usize::MAX,
            reads: Cell::new(0),
        };
        let mut ranges = Ranges::new(store, UNIT, false);
        ranges.add_slab(BASE, size * UNIT, true);
        Self { ranges, progress: Rc::default() }
    }

    pub fn take(&mut self, want: Want, known: &[Point]) -> Option<Claim> {
        let known: Frontier = known.iter().copied().collect();
        let reach = Reach::new(&known, &*self.progress);
        match self.ranges.take(want, &reach, None, &mut { Work::UNLIMITED }) {
            Search::Found(claim) => Some(claim),
            _ => None,
        }
    }

    /// Where a request goes, in units.
    pub fn place(&mut self, size: u64, known: &[Point]) -> Option<u64> {
        Some((self.take(units(size), known)?.address - BASE) / UNIT)
    }

    /// Where the request of queue 0 goes.
    pub fn place_for_queue(&mut self, size: u64, known: &[Point]) -> Option<u64> {
        let known: Frontier = known.iter().copied().collect();
        let reach = Reach::new(&known, &*self.progress).of_queue(Timeline(0));
        let own = self.ranges.take_own(Timeline(0), 0, size * UNIT);
        Some((own.or_else(|| self.ranges.take_ordered(size * UNIT, 0, &reach))?.1 - BASE) / UNIT)
    }

    pub fn release(&mut self, index: u32, death: &[Point]) {
        self.ranges.store.replace_death(index, death.iter().copied().collect());
        self.ranges.release(index, &*self.progress);
    }

    /// Fills a slab with these sizes in order, and then frees each that has a frontier.
    pub fn laid_out(queues: u32, pieces: &[Piece<'_>]) -> Self {
        let mut rig = Self::new(pieces.iter().map(|piece| piece.0).sum(), queues);
        let taken: Vec<_> = pieces.iter().map(|it| rig.take(units(it.0), &[]).unwrap()).collect();
        for (claim, (_, death)) in taken.iter().zip(pieces) {
            death.iter().for_each(|death| rig.release(claim.index, death));
        }
        rig
    }

    /// Stops the store's growth, and spends the spare nodes on watches of timelines from 1 up.
    pub fn run_out_of_nodes(&mut self) {
        self.ranges.store.most_nodes = self.ranges.store.nodes.len();
        (1..).find(|&timeline| self.ranges.watch_for(Timeline(timeline)).is_none());
    }

    pub fn complete(&self, point: Point) {
        self.progress[point.timeline().0 as usize].advance(point.epoch());
    }

    /// The nodes that `work` reads.
    pub fn reads(&mut self, work: impl FnOnce(&mut Self)) -> u64 {
        self.ranges.store.reads.set(0);
        work(self);
        self.ranges.store.reads.get()
    }
}
