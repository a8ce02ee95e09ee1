//! The metadata's home: vectors that grow, or memory that the caller supplied.

use super::{Bins, Node, Watch};
use crate::timeline::{Frontier, Timeline};

pub trait Store {
    /// The heads of the bins for one doubling of size: a power of two of them, up to 32.
    type Row: Copy + Default + AsRef<[u32]> + AsMut<[u32]>;
    /// Whether a failed timeline can recover. Quarantining a range may then allocate.
    const RECOVERS: bool = false;

    /// A store that must not panic gives a blank node for an index that it does not have.
    fn node(&self, index: u32) -> &Node;
    fn node_mut(&mut self, index: u32) -> &mut Node;
    fn node_count(&self) -> u32;
    /// The index of a node that has never been used.
    fn add_node(&mut self) -> Option<u32>;

    /// The death frontier of a wide fragment. It is empty for any other fragment, and not this
    /// layer's to touch for a live node.
    fn death<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R;
    fn replace_death(&mut self, index: u32, death: Frontier) -> Frontier;

    /// By holder. A store with no holes and no queues needs only the first two.
    fn bins(&self) -> &[Bins<Self::Row>];
    fn bins_mut(&mut self) -> &mut [Bins<Self::Row>];
    /// Makes the bins of the holders that are not queues, if it has put that off.
    fn add_bins(&mut self) {}

    fn watches(&self) -> &[Watch];
    fn watches_mut(&mut self) -> &mut [Watch];
    /// The place of a timeline's watch.
    fn watch_of(&self, timeline: Timeline) -> Option<usize>;
    /// Keeps a watch, and gives it a holder with empty bins if its timeline is a queue's.
    fn add_watch(&mut self, watch: Watch);
    /// Drops a watch whose holder has nothing, and moves the last to its place. `false` if it stays.
    fn remove_watch(&mut self, _at: usize) -> bool {
        false
    }
}
