//! Queues: the steady paths, closing an epoch, and the end of a pool.

use fencepool::backend::Slab;
use fencepool::internals::shim::execution::check_drops;
use fencepool::internals::{Block, Points};
use fencepool::{Frontier, Member, Pool, Properties, Queue, arena};

use crate::device::{Rig, UNIT, at_once, slabs};
use crate::harness::{Model, both, ideal_locks, model, reach};

pub const MODELS: &[Model] = &[
    model!(steady_paths_on_a_heap).reaches(&["backed off"]),
    model!(steady_paths_on_a_fixed_pool).reaches(&["lost a race"]),
    model!(a_wide_frontier_is_read_while_its_block_changes_hands).reaches(&["old", "none", "new"]),
    model!(steady_alloc_against_another_queue).preemptions(5).reaches(&["its own", "the other's"]),
    model!(closing_an_epoch_against_a_free).reaches(&["inherited", "waited"]),
    model!(closing_an_epoch_against_a_wait_for_it),
    model!(inheriting_against_a_later_free),
    model!(the_last_buffer_against_the_last_handle)
        .preemptions(3)
        .spurious_wakes(0)
        .reaches(&["slept"]),
    model!(an_external_buffer_goes_back_after_its_work)
        .preemptions(3)
        .spurious_wakes(0)
        .reaches(&["slept"]),
];

/// Two queues, of which the first has freed all the pool's memory once already.
fn warm(member: Member, units: u64) -> (Rig, Pool, Queue, Queue) {
    let (rig, pool) = Rig::new(member, units);
    let (one, other) = (pool.queue().unwrap(), pool.queue().unwrap());
    drop((0..units).map(|_| rig.alloc(&one, UNIT).unwrap()).collect::<Vec<_>>());
    (rig, pool, one, other)
}

/// Two threads share a queue. One frees while the other allocates, and there is room for both.
fn steady_paths(member: Member) {
    let (rig, pool, queue, _) = warm(member, 2);
    let held = rig.alloc(&queue, UNIT).unwrap();
    drop(both(|| rig.alloc(&queue, at_once(1)).unwrap(), || held.release()));
    rig.finish(&pool);
}

/// One thread takes a block and releases it again, while another asks what it waits for.
fn a_wide_frontier_is_read_while_its_block_changes_hands() {
    let death =
        |epoch| Frontier::from_iter((0..3).map(|it| arena::timeline(it).unwrap().at(epoch)));
    let block = Block::<Points>::default();
    // SAFETY: a new block is its maker's.
    unsafe { block.put_more(death(1)) };
    // SAFETY: only this thread acts as the owner.
    let change_hands = || unsafe {
        assert_eq!(block.take_death(), death(1));
        block.put_more(death(2));
    };
    let ((), seen) = both(change_hands, || block.find_wide(|_| true));
    reach(["none", "old", "new"][seen.map_or(0, |point| point.epoch() as usize)]);
}

fn steady_paths_on_a_heap() {
    steady_paths(slabs());
}

fn steady_paths_on_a_fixed_pool() {
    steady_paths(Member::fixed(UNIT, UNIT, 2));
}

/// The owner of a free takes it back, while another queue is about to wait for it on the device.
fn steady_alloc_against_another_queue() {
    ideal_locks();
    let (rig, pool, one, other) = warm(slabs(), 1);
    let (own, others) = both(|| rig.alloc(&one, at_once(1)), || rig.alloc(&other, at_once(1)));
    assert_ne!(own.is_ok(), others.is_ok(), "there is room for one of them");
    reach(if own.is_ok() { "its own" } else { "the other's" });
    drop((own, others));
    rig.finish(&pool);
}

/// Whichever epoch the free notes, a queue that waits for that epoch is behind the free's kernel.
fn closing_an_epoch_against_a_free() {
    let (rig, pool, one, other) = warm(slabs(), 1);
    let held = rig.alloc(&one, UNIT).unwrap();
    let use_and_free = || {
        rig.kernel(&one, &held.memory);
        drop(held);
    };
    other.wait(&both(|| one.record().unwrap(), use_and_free).0).unwrap();
    drop(rig.alloc(&other, at_once(1)).unwrap());
    reach(if pool.stats().waits == 0 { "inherited" } else { "waited" });
    rig.finish(&pool);
}

/// The pool needs the event of the epoch that the user is closing.
fn closing_an_epoch_against_a_wait_for_it() {
    let (rig, pool, one, other) = warm(slabs(), 1);
    drop(both(|| one.record().unwrap(), || rig.alloc(&other, at_once(1)).unwrap()));
    assert_eq!(pool.stats().waits, 1);
    rig.finish(&pool);
}

/// A free after the event is not covered by a wait for the event.
fn inheriting_against_a_later_free() {
    let (rig, pool, one, other) = warm(slabs(), 1);
    let event = one.record().unwrap();
    let free_and_close = || {
        drop(rig.alloc(&one, at_once(1)).unwrap());
        one.record().unwrap()
    };
    both(|| other.wait(&event).unwrap(), free_and_close);
    drop(rig.alloc(&other, at_once(1)).unwrap());
    assert_eq!(pool.stats().waits, 1);
    rig.finish(&pool);
}

/// A buffer does not count as a reference to its pool, yet its release touches nothing that has gone.
fn the_last_buffer_against_the_last_handle() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let queue = pool.queue().unwrap();
    let buffer = rig.alloc(&queue, UNIT).unwrap();
    rig.complete(&queue);
    drop(queue);
    check_drops(true);
    both(|| drop(pool), || drop(buffer));
}

/// The helper thread ends only once it has called the owner, so a lost wake-up is a deadlock.
fn an_external_buffer_goes_back_after_its_work() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let queue = pool.queue().unwrap();
    let lent = rig.alloc(&queue, UNIT).unwrap();
    let (after, slab) = (queue.now(), Slab::new(0, UNIT).with_address(lent.memory.address()));
    let release = move |result: fencepool::Result<()>| {
        result.unwrap();
        assert!(fencepool::internals::Progress::is_complete(&fencepool::internals::Table, after));
    };
    // SAFETY: nothing touches the memory.
    drop(unsafe { queue.wrap(slab, Properties::DEVICE, release) }.unwrap());
    rig.complete(&queue);
}
