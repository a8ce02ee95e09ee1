//! When a queue that meets others at a heap's lock moves on. Real threads would meet only by chance.

use super::*;
use crate::backend::sim::Sim;
use crate::{Device, Member, Pool, PoolBuilder, Queue};

struct Crowd {
    pool: Pool,
    queue: Queue,
    clients: [Client; 2],
}

impl Crowd {
    fn new(configure: impl FnOnce(PoolBuilder) -> PoolBuilder) -> Self {
        let pool = configure(Pool::builder(&Device::new(Sim::new()))).build().unwrap();
        let clients = [0, 1].map(|id| pool.core.client(Timeline(id), Arc::default()));
        Self { queue: pool.queue().unwrap(), pool, clients }
    }

    /// Has `among` clients find the lock held in turn, and returns their moves so far.
    fn meet(&self, times: u32, among: usize) -> u32 {
        let shard = self.pool.core.routes.first().shard(Lane::FIRST, 1 << 20);
        let Kind::Heap(heap) = &shard.kind else { panic!("the member is a heap") };
        for client in self.clients[..among].iter().cycle().take(times as usize) {
            assert_eq!(self.pool.core.contend(shard, heap, 1 << 40, client), None);
        }
        self.clients.iter().map(|client| client.lane().moves).sum()
    }

    fn allocate(&self, times: u64) {
        (0..times).for_each(|_| drop(self.queue.alloc(1 << 20).unwrap()));
    }
}

#[test]
fn one_queue_moves_for_each_series_of_meetings_with_another() {
    let crowd = Crowd::new(|builder| builder);
    let moves = [COLLISIONS - 2, 2, COLLISIONS - 2, 2].map(|times| crowd.meet(times, 2));
    assert_eq!(moves, [0, 1, 1, 2]);
    assert_eq!(crowd.meet(4 * COLLISIONS, 1), 2);
}

#[test]
fn meetings_count_together_only_within_the_window() {
    for (between, moves) in [(COLLISION_WINDOW, 1), (COLLISION_WINDOW + 1, 0)] {
        let crowd = Crowd::new(|builder| builder);
        crowd.allocate(2 * COLLISION_WINDOW);
        crowd.meet(COLLISIONS - 2, 2);
        crowd.allocate(between);
        assert_eq!(crowd.meet(2, 2), moves);
    }
}

#[test]
fn no_queue_moves_if_the_shards_are_set_or_the_budget_has_no_room_for_another() {
    let set = Crowd::new(|builder| builder.member(Member::heap().shards(1)));
    let full = Crowd::new(|builder| builder.budget(2 << 20));
    for crowd in [set, full] {
        crowd.allocate(1);
        assert_eq!(crowd.meet(COLLISIONS, 2), 0);
    }
}

#[test]
fn each_move_leads_to_the_next_shard_and_in_the_end_back_to_the_first() {
    let crowd = Crowd::new(|builder| builder);
    let route = crowd.pool.core.routes.first();
    for moves in 0..2 * route.lanes {
        let shard = route.shard(Lane { number: 0, moves }, 1 << 20);
        assert!(std::ptr::eq(shard, &route.shards[(moves % route.lanes) as usize]), "{moves}");
    }
}

#[test]
fn queues_that_were_made_in_a_row_pin_stripes_in_a_row() {
    assert_eq!([8, 10, 12].map(Timeline).map(stripe), [4, 5, 6]);
}
