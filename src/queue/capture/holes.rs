//! The free parts of a graph's memory in one slab.
//!
//! Each has a death frontier on the branches of the capture. Neighbours stay apart unless those are
//! equal, and a request takes any run of them that its branch is ordered after.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Frontier;

/// By first address, each with its end.
#[derive(Debug, Default)]
pub struct Holes(BTreeMap<u64, (u64, Frontier)>);

impl Holes {
    pub fn insert(&mut self, Range { mut start, mut end }: Range<u64>, death: Frontier) {
        if let Some((&before, hole)) = self.0.range(..start).next_back()
            && (hole.0, &hole.1) == (start, &death)
        {
            start = before;
        }
        if let Some(&(after, _)) = self.0.get(&end).filter(|(_, other)| *other == death) {
            self.0.remove(&std::mem::replace(&mut end, after));
        }
        self.0.insert(start, (end, death));
    }

    /// Takes out a part of a run.
    pub fn remove(&mut self, taken: &Range<u64>) {
        while let Some((&start, _)) =
            self.0.range(..taken.end).next_back().filter(|(_, (end, _))| *end > taken.start)
            && let Some((end, death)) = self.0.remove(&start)
        {
            for rest in [start..taken.start, taken.end..end] {
                if !rest.is_empty() {
                    self.0.insert(rest.start, (rest.end, death.clone()));
                }
            }
        }
    }

    /// The longest stretches that a branch which is ordered after `known` may use.
    pub fn runs(&self, known: &Frontier) -> Vec<Range<u64>> {
        let mut runs = Vec::<Range<u64>>::new();
        for (&start, &(end, _)) in self.0.iter().filter(|(_, (_, death))| known.dominates(death)) {
            match runs.last_mut().filter(|run| run.end == start) {
                Some(run) => run.end = end,
                None => runs.push(start..end),
            }
        }
        runs
    }

    /// Opens them to every branch, for a capture whose graph runs after all the earlier ones.
    pub fn settle(&mut self) {
        for (start, (end, _)) in std::mem::take(&mut self.0) {
            self.insert(start..end, Frontier::new());
        }
    }
}
