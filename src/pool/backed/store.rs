//! A heap's metadata, in memory that grows.

use std::sync::Arc;

use crate::pool::{Cells, Death};
use crate::range::{BUILT_IN_LISTS, Hot, List, Node, SENTINELS, Store};
use crate::sync::Segments;
use crate::sync::shim::AtomicU32;
use crate::timeline::{Frontier, Kind, Timeline};

#[derive(Clone, Default)]
pub struct SharedCells(Arc<(Segments<Death>, Segments<AtomicU32>)>);

impl Cells for SharedCells {
    #[inline]
    fn death(&self, index: u32) -> Option<&Death> {
        self.0.0.get(index)
    }

    #[inline]
    fn link(&self, index: u32) -> Option<&AtomicU32> {
        self.0.1.get(index)
    }
}

pub struct Growing {
    nodes: Vec<Node>,
    floors: Vec<[u64; 2]>,
    lists: Vec<List>,
    hot: Vec<Hot>,
    /// By timeline id, an index into `hot`, or `u32::MAX`.
    hot_of: Vec<u32>,
    /// Dedicated slabs are never reused, so they have no hot lists.
    reuses: bool,
    cells: SharedCells,
}

impl Growing {
    pub fn new(cells: SharedCells, reuses: bool) -> Self {
        Self {
            nodes: vec![Node::BLANK; SENTINELS],
            floors: vec![[0; 2]; SENTINELS],
            lists: vec![List::EMPTY; BUILT_IN_LISTS],
            hot: Vec::new(),
            hot_of: Vec::new(),
            reuses,
            cells,
        }
    }
}

impl Store for Growing {
    #[inline]
    fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    #[inline]
    fn nodes_mut(&mut self) -> &mut [Node] {
        &mut self.nodes
    }

    fn add_node(&mut self) -> Option<u32> {
        let index = u32::try_from(self.nodes.len()).ok().filter(|&index| index < u32::MAX)?;
        if self.nodes.len() == self.nodes.capacity() {
            // Doubling would make the unused tail most of the metadata.
            let more = (self.nodes.len() / 64).max(8);
            self.nodes.try_reserve_exact(more).ok()?;
            self.floors.try_reserve_exact(more).ok()?;
        }
        self.cells.0.0.get_or_grow(index);
        self.cells.0.1.get_or_grow(index);
        self.nodes.push(Node::BLANK);
        self.floors.push([0; 2]);
        Some(index)
    }

    fn floors(&self) -> &[[u64; 2]] {
        &self.floors
    }

    fn floors_mut(&mut self) -> &mut [[u64; 2]] {
        &mut self.floors
    }

    fn death<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R {
        // SAFETY: the store is behind the lock, and the range allocator names only free nodes.
        unsafe { self.cells.read(index, read) }
    }

    fn replace_death(&mut self, index: u32, death: Frontier) -> Frontier {
        // SAFETY: as in `death`.
        unsafe { self.cells.replace(index, death) }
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

    #[inline]
    fn hot(&self) -> &[Hot] {
        &self.hot
    }

    #[inline]
    fn hot_mut(&mut self) -> (&mut [Node], &mut [Hot]) {
        (&mut self.nodes, &mut self.hot)
    }

    #[inline]
    fn hot_of(&self, timeline: Timeline) -> Option<u32> {
        self.hot_of.get(timeline.0 as usize).copied().filter(|&hot| hot != u32::MAX)
    }

    fn add_hot(&mut self, timeline: Timeline) -> Option<u32> {
        if self.reuses && timeline.kind() == Some(Kind::Queue) && self.hot_of(timeline).is_none() {
            let id = timeline.0 as usize;
            self.hot_of.resize(self.hot_of.len().max(id + 1), u32::MAX);
            self.hot_of[id] = self.hot.len() as u32;
            self.hot.push(Hot::new(timeline));
        }
        self.hot_of(timeline)
    }
}
