//! What each kind of allocator says of its memory, which decides who is woken and who gives up.

use super::super::allocator::{Demand, Effort};
use super::super::{Allocation, Lane, Requester, Shard};
use super::{PAGE, lose, pool_with};
use crate::range::Want;
use crate::timeline::{Frontier, Reach, Table};
use crate::{Deadline, Error, ErrorKind, Member, Pool, Request};

const ANYONE: &Frontier = &Frontier::new();

fn first(pool: &Pool) -> &Shard {
    &pool.core.routes.first().shards[0]
}

/// The room for `size` bytes that would commit `commit`, if the pool may grow by `growth`.
fn room(shard: &Shard, (size, commit): (u64, u64), growth: u64) -> u64 {
    let want = Want { size, alignment: 256 };
    let demand = Demand { want, commit, reach: None, effort: Effort::Usual, place: None };
    shard.allocator().room(&shard.backing, &demand, growth)
}

#[test]
fn each_kind_knows_whether_anything_is_live() {
    for member in [Member::heap(), Member::direct(), Member::fixed(PAGE, 256, 2)] {
        let (_, pool) = pool_with(|builder| builder.member(member));
        let has_live = || pool.core.shards().any(|shard| shard.allocator().has_live());
        let held = pool.allocate(PAGE, ANYONE).unwrap();
        assert!(has_live());
        drop(held);
        assert!(!has_live());
    }
}

#[test]
fn a_new_slab_gives_room_only_if_all_of_it_can_be_committed() {
    let (_, direct) = pool_with(|builder| builder.member(Member::direct()));
    let rooms = [100, 600, 1024].map(|growth| room(first(&direct), (512, 1024), growth));
    assert_eq!(rooms, [100, 511, 1024]);
    let (_, fixed) = pool_with(|builder| builder.member(Member::fixed(512, 256, 2)));
    let rooms = [1023, 1024, 1025].map(|growth| room(first(&fixed), (512, 1024), growth));
    assert_eq!(rooms, [0, 1024, 1024]);
}

#[test]
fn the_padding_of_a_fixed_member_is_free_with_its_blocks_and_stays_under_a_goal_that_is_met() {
    let (_, pool) = pool_with(|builder| builder.member(Member::fixed(4096, 4096, 2)));
    let held = pool.allocate(1, ANYONE).unwrap();
    let committed = pool.stats().committed_bytes;
    assert!(committed > 8192);
    assert_eq!(first(&pool).allocator().free_and_quarantined(), (committed - 4096, 0));
    drop(held);
    pool.trim(committed).unwrap();
    assert_eq!(pool.stats().committed_bytes, committed);
}

#[test]
fn growable_pages_count_as_free_within_reach_and_pinned_as_a_heaps_do() {
    let (sim, pool) = pool_with(|builder| builder);
    let [idle, pending, doomed] = [(); 3].map(|()| pool.queue().unwrap());
    let buffers = [(&idle, 2), (&pending, 3), (&doomed, 1)].map(|(queue, pages)| {
        let mut buffer = queue.alloc_growable(8 * PAGE).unwrap();
        queue.resize(&mut buffer, pages * PAGE).map(|()| buffer).unwrap()
    });
    drop(buffers);
    let events = [&idle, &doomed].map(|queue| queue.record().unwrap());
    sim.complete(idle.stream());
    sim.fail(doomed.stream(), Error::invalid("unplugged"));
    assert_eq!(events.map(|event| event.is_complete().ok()), [Some(true), None]);

    let shard = pool.core.routes.first().growable.get().unwrap();
    assert_eq!(shard.allocator().free_and_quarantined(), (5 * PAGE, PAGE));
    assert_eq!(shard.allocator().pinned(&shard.backing).bytes, PAGE);
    let within = |known: &Frontier| shard.allocator().within(&Reach::new(known, &Table)) / PAGE;
    assert_eq!([within(ANYONE), within(&pending.now().into())], [2, 5]);
}

#[test]
fn the_room_of_a_growable_buffer_is_the_whole_pages_beyond_those_that_it_has() {
    let (sim, pool) = pool_with(|builder| builder.budget(5 * PAGE + 7));
    lose(&sim, &pool, PAGE);
    let queue = pool.queue().unwrap();
    let mut buffer = queue.alloc_growable(8 * PAGE).unwrap();
    queue.resize(&mut buffer, PAGE).unwrap();
    let _held = queue.alloc(PAGE).unwrap();
    let mut resize = |pages| {
        let request = Request::new(pages * PAGE).deadline(Deadline::NOW);
        queue.resize(&mut buffer, request).unwrap_err()
    };
    assert_eq!(resize(4).kind(), ErrorKind::TimedOut);
    assert_eq!(resize(5).to_string(), Error::quarantined(4 * PAGE, 3 * PAGE).to_string());
}

#[test]
fn a_reservation_is_marked_only_while_a_trace_or_a_meter_waits_for_it() {
    let (_, pool) = pool_with(|builder| builder);
    let host = Requester { known: ANYONE, queue: None, lane: Lane::FIRST };
    let marks = [Request::new(PAGE), Request::new(PAGE).tag("weights")].map(|request| {
        let reservation = pool.core.try_ready(&request, host, Default::default());
        let allocation = Allocation::of(reservation.unwrap().unwrap());
        (allocation.is_recorded(), allocation.release(Frontier::new())).0
    });
    assert_eq!(marks, [false, true]);
}

#[test]
fn slabs_of_their_own_count_as_free_or_as_quarantined() {
    let (sim, pool) = pool_with(|builder| builder.member(Member::direct()));
    lose(&sim, &pool, PAGE);
    let queue = pool.queue().unwrap();
    drop(queue.alloc(2 * PAGE).unwrap());
    assert_eq!(first(&pool).allocator().free_and_quarantined(), (2 * PAGE, PAGE));
}
