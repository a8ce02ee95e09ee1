//! The order that a trace itself sets up, worked out with no help from the pool under test.

use crate::trace::{Op, slot};

/// For each stream, the latest row whose work is covered.
#[derive(Clone, Debug, Default)]
struct Clock(Vec<u64>);

impl Clock {
    fn get(&self, stream: u32) -> u64 {
        self.0.get(stream as usize).copied().unwrap_or(0)
    }

    fn join(&mut self, other: &Self) {
        for (stream, &row) in (0..).zip(&other.0) {
            let own = slot(&mut self.0, stream);
            *own = row.max(*own);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Order {
    streams: Vec<Clock>,
    events: Vec<Clock>,
    host: Clock,
    /// The latest row at which the host waited for every stream.
    all_synced: u64,
}

impl Order {
    pub fn apply(&mut self, op: Op, row: u64) {
        match op {
            Op::Record { event, stream } => *slot(&mut self.events, event) = self.now(stream, row),
            Op::Wait { event, stream } => {
                slot(&mut self.streams, stream).join(slot(&mut self.events, event))
            }
            Op::Sync { stream: Some(stream) } => {
                let now = self.now(stream, row);
                self.host.join(&now);
            }
            Op::Sync { stream: None } => self.all_synced = row,
            _ => {}
        }
    }

    /// Whether what `stream` is given now runs after what `other` was given at `row`.
    pub fn follows(&self, stream: u32, other: u32, row: u64) -> bool {
        let seen = self.streams.get(stream as usize).map_or(0, |clock| clock.get(other));
        stream == other || row <= seen.max(self.host.get(other)).max(self.all_synced)
    }

    fn now(&mut self, stream: u32, row: u64) -> Clock {
        let mut clock = slot(&mut self.streams, stream).clone();
        *slot(&mut clock.0, stream) = row;
        clock
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_passes_through_events_and_the_host_but_not_backwards() {
        let mut order = Order::default();
        order.apply(Op::Record { event: 0, stream: 0 }, 2);
        order.apply(Op::Wait { event: 0, stream: 1 }, 4);
        order.apply(Op::Record { event: 0, stream: 1 }, 5);
        order.apply(Op::Wait { event: 0, stream: 2 }, 6);
        assert!(order.follows(2, 0, 1) && !order.follows(2, 0, 3) && !order.follows(3, 0, 1));
        order.apply(Op::Sync { stream: Some(2) }, 7);
        assert!(order.follows(3, 0, 1) && !order.follows(3, 0, 3));
        order.apply(Op::Sync { stream: None }, 8);
        assert!(order.follows(3, 0, 3) && !order.follows(3, 0, 9));
    }
}
