//! A heap's metadata, in memory that grows.

use std::sync::Arc;

use crate::pool::{Cells, Death};
use crate::range::{Bins, Holder, Node, SENTINELS, Store, Watch};
use crate::sync::Segments;
use crate::sync::shim::AtomicU32;
use crate::timeline::{Frontier, Kind, Timeline};

#[derive(Clone, Default)]
pub struct SharedCells(Arc<(Segments<Death>, Segments<AtomicU32>)>);

impl Cells for SharedCells {
    type Stored = Frontier;

    #[inline]
    fn death(&self, index: u32) -> Option<&Death> {
        self.0.0.get(index)
    }

    #[inline]
    fn link(&self, index: u32) -> Option<&AtomicU32> {
        self.0.1.get(index)
    }
}

/// A bin for each 3% of size.
type Row = [u32; 32];

pub struct Growing {
    nodes: Vec<Node>,
    bins: Vec<Bins<Row>>,
    /// Queues' holders that no watch has now. Their bins are empty.
    vacant: Vec<Holder>,
    watches: Vec<Watch>,
    /// By timeline id, a place in `watches`, or `u32::MAX`.
    places: Vec<u32>,
    cells: SharedCells,
}

impl Growing {
    pub fn new(cells: SharedCells) -> Self {
        let (bins, vacant, watches, places) = Default::default();
        Self { nodes: vec![Node::BLANK; SENTINELS], bins, vacant, watches, places, cells }
    }

    /// With more queues than a holder's number can tell apart, the rest go without.
    fn new_holder(&mut self) -> Option<Holder> {
        self.add_bins();
        let holder = Holder(self.bins.len().try_into().ok()?);
        holder.is_queue().then(|| self.bins.push(Bins::default())).map(|()| holder)
    }
}

impl Store for Growing {
    type Row = Row;

    #[inline(always)]
    fn node(&self, index: u32) -> &Node {
        &self.nodes[index as usize]
    }

    #[inline(always)]
    fn node_mut(&mut self, index: u32) -> &mut Node {
        &mut self.nodes[index as usize]
    }

    fn node_count(&self) -> u32 {
        self.nodes.len() as u32
    }

    fn add_node(&mut self) -> Option<u32> {
        let index = u32::try_from(self.nodes.len()).ok().filter(|&index| index < u32::MAX)?;
        if self.nodes.len() == self.nodes.capacity() {
            // Doubling would make the unused tail most of the metadata.
            self.nodes.try_reserve_exact((self.nodes.len() / 64).max(8)).ok()?;
        }
        self.cells.0.0.get_or_grow(index);
        self.cells.0.1.get_or_grow(index);
        self.nodes.push(Node::BLANK);
        Some(index)
    }

    #[inline]
    fn death<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R {
        // SAFETY: the store is behind the lock, and the range allocator names only free nodes.
        unsafe { self.cells.read(index, read) }
    }

    #[inline]
    fn replace_death(&mut self, index: u32, death: Frontier) -> Frontier {
        // SAFETY: as in `death`.
        unsafe { self.cells.replace(index, death) }
    }

    #[inline(always)]
    fn bins(&self) -> &[Bins<Row>] {
        &self.bins
    }

    #[inline(always)]
    fn bins_mut(&mut self) -> &mut [Bins<Row>] {
        &mut self.bins
    }

    fn add_bins(&mut self) {
        self.bins.resize(self.bins.len().max(Holder::FIRST_QUEUE.0.into()), Bins::default());
    }

    #[inline(always)]
    fn watches(&self) -> &[Watch] {
        &self.watches
    }

    #[inline(always)]
    fn watches_mut(&mut self) -> &mut [Watch] {
        &mut self.watches
    }

    #[inline(always)]
    fn watch_of(&self, timeline: Timeline) -> Option<usize> {
        let place = *self.places.get(timeline.0 as usize)? as usize;
        (place < self.watches.len()).then_some(place)
    }

    fn add_watch(&mut self, mut watch: Watch) {
        if watch.timeline.kind() == Some(Kind::Queue) {
            watch.holder = self.vacant.pop().or_else(|| self.new_holder()).unwrap_or(watch.holder);
        }
        let id = watch.timeline.0 as usize;
        self.places.resize(self.places.len().max(id + 1), u32::MAX);
        self.places[id] = self.watches.len() as u32;
        self.watches.push(watch);
    }

    fn remove_watch(&mut self, at: usize) -> bool {
        let watch = self.watches.swap_remove(at);
        self.places[watch.timeline.0 as usize] = u32::MAX;
        self.watches.get(at).inspect(|moved| self.places[moved.timeline.0 as usize] = at as u32);
        self.vacant.extend(Some(watch.holder).filter(|holder| holder.is_queue()));
        true
    }
}

#[cfg(all(test, not(any(loom, shuttle))))]
#[test]
fn nodes_are_added_in_steps_of_a_sixty_fourth() {
    let (mut store, mut steps) = (Growing::new(SharedCells::default()), 0);
    for _ in 0..8192 {
        let before = store.nodes.capacity();
        store.add_node().unwrap();
        steps += usize::from(store.nodes.capacity() != before);
        assert!(store.nodes.capacity() - store.nodes.len() < (store.nodes.len() / 64).max(8));
    }
    assert!(steps < 256, "{steps}");
}
