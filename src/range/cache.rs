//! A queue's cache of its last few frees of the smallest size. Half of the tensors that a training
//! step allocates are scalars, which all have it.
//!
//! A cached node counts as pending, but is withdrawn from the extents, and keeps its epoch.
//! Every search empties the caches first (promise 5).

use super::node::NIL;
use super::{Ranges, Store};
use crate::tuning::{CACHED, GRANULE};

#[derive(Clone, Copy, Debug)]
pub struct Cache {
    count: u32,
    nodes: [u32; CACHED],
}

impl Cache {
    pub const EMPTY: Self = Self { count: 0, nodes: [NIL; CACHED] };

    #[inline(always)]
    pub fn nodes(&self) -> &[u32] {
        self.nodes.get(..self.count as usize).unwrap_or(&[])
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// `false` if it is full.
    #[inline(always)]
    pub fn push(&mut self, index: u32) -> bool {
        let Some(place) = self.nodes.get_mut(self.count as usize) else { return false };
        (*place, self.count) = (index, self.count + 1);
        true
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<u32> {
        let index = *self.nodes.get(self.count.wrapping_sub(1) as usize)?;
        self.count -= 1;
        Some(index)
    }
}

impl<S: Store> Ranges<S> {
    /// Makes fragments of what the watch at `at` has cached.
    #[inline(never)]
    pub(super) fn flush(&mut self, at: usize) {
        let Some(watch) = self.store.watches_mut().get_mut(at) else { return };
        let (cache, watch) = (core::mem::replace(&mut watch.cache, Cache::EMPTY), *watch);
        for &index in cache.nodes() {
            debug_assert_eq!(self.size(index), GRANULE);
            self.file_own(index, &watch, watch.timeline.at(self.node(index).epoch));
        }
    }
}
