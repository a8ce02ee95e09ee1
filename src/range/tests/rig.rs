//! A range allocator on plain vectors, with timelines that a test moves.

use super::super::{BUILT_IN_LISTS, Claim, Cursor, Hot, List, Node, Ranges, SENTINELS, Search};
use super::super::{Store, Want, Work};
use crate::timeline::{Completed, Frontier, Point, Progress, Timeline};

pub const UNIT: u64 = 256;
pub const BASE: u64 = 1 << 32;

pub struct Plain {
    nodes: Vec<Node>,
    floors: Vec<[u64; 2]>,
    deaths: Vec<Frontier>,
    lists: Vec<List>,
    hot: Vec<Hot>,
    /// Timelines below this have hot lists.
    queues: u32,
}

impl Store for Plain {
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    fn nodes_mut(&mut self) -> &mut [Node] {
        &mut self.nodes
    }

    fn add_node(&mut self) -> Option<u32> {
        let index = self.nodes.len();
        self.nodes.push(Node::BLANK);
        self.floors.push([0; 2]);
        self.deaths.push(Frontier::new());
        Some(index as u32)
    }

    fn floors(&self) -> &[[u64; 2]] {
        &self.floors
    }

    fn floors_mut(&mut self) -> &mut [[u64; 2]] {
        &mut self.floors
    }

    fn death<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R {
        read(&self.deaths[index as usize])
    }

    fn replace_death(&mut self, index: u32, death: Frontier) -> Frontier {
        std::mem::replace(&mut self.deaths[index as usize], death)
    }

    fn lists(&self) -> &[List] {
        &self.lists
    }

    fn lists_mut(&mut self) -> &mut [List] {
        &mut self.lists
    }

    fn add_list(&mut self) {
        self.lists.push(List::EMPTY);
    }

    fn hot(&self) -> &[Hot] {
        &self.hot
    }

    fn hot_mut(&mut self) -> (&mut [Node], &mut [Hot]) {
        (&mut self.nodes, &mut self.hot)
    }

    fn hot_of(&self, timeline: Timeline) -> Option<u32> {
        Some(timeline.0).filter(|&id| id < self.queues)
    }

    fn add_hot(&mut self, timeline: Timeline) -> Option<u32> {
        self.hot_of(timeline)
    }
}

pub fn at(timeline: u32, epoch: u64) -> Point {
    Timeline(timeline).at(epoch)
}

pub fn units(count: u64) -> Want {
    Want { size: count * UNIT, alignment: UNIT }
}

pub struct Rig {
    pub ranges: Ranges<Plain>,
    pub progress: [Completed; Timeline::OWN as usize],
}

impl Rig {
    /// One slab of so many units.
    pub fn new(size: u64, queues: u32) -> Self {
        let store = Plain {
            nodes: vec![Node::BLANK; SENTINELS],
            floors: vec![[0; 2]; SENTINELS],
            deaths: vec![Frontier::new(); SENTINELS],
            lists: vec![List::EMPTY; BUILT_IN_LISTS],
            hot: (0..queues).map(|id| Hot::new(Timeline(id))).collect(),
            queues,
        };
        let mut ranges = Ranges::new(store, UNIT);
        ranges.add_slab(BASE, size * UNIT, true);
        Self { ranges, progress: Default::default() }
    }

    pub fn search(
        &mut self,
        want: Want,
        known: &[Point],
        from: Option<Cursor>,
        mut work: Work,
    ) -> Search {
        let known: Frontier = known.iter().copied().collect();
        let reach = |timeline| self.progress.reach(timeline, known.epoch(timeline));
        self.ranges.take(want, &reach, from, &self.progress, &mut work)
    }

    pub fn take(&mut self, want: Want, known: &[Point]) -> Option<Claim> {
        match self.search(want, known, Some(Cursor::START), Work::UNLIMITED) {
            Search::Found(claim) => Some(claim),
            _ => None,
        }
    }

    /// Where a request goes, in units.
    pub fn place(&mut self, size: u64, known: &[Point]) -> u64 {
        (self.take(units(size), known).expect("there is room").address - BASE) / UNIT
    }

    pub fn release(&mut self, index: u32, death: &[Point]) {
        self.ranges.store.replace_death(index, death.iter().copied().collect());
        self.ranges.release(index, &self.progress, &mut { Work::UNLIMITED });
    }

    /// Fills a slab with these sizes in order, and then frees each that has a frontier.
    pub fn laid_out(queues: u32, pieces: &[(u64, Option<&[Point]>)]) -> Self {
        let mut rig = Self::new(pieces.iter().map(|piece| piece.0).sum(), queues);
        let taken: Vec<_> = pieces.iter().map(|it| rig.take(units(it.0), &[]).unwrap()).collect();
        for (claim, (_, death)) in taken.iter().zip(pieces) {
            death.iter().for_each(|death| rig.release(claim.index, death));
        }
        rig
    }

    pub fn complete(&self, point: Point) {
        self.progress[point.timeline().0 as usize].advance(point.epoch());
    }
}
