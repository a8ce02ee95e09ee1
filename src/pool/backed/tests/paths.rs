//! Which path a call takes, and when it signals.

use super::super::Lane;
use super::super::shard::Kind;
use super::{PAGE, pool_with, signals};
use crate::backend::sim::Sim;
use crate::timeline::{Frontier, Reach, Table};
use crate::{Device, Member, Pool, Request};

const ANYONE: &Frontier = &Frontier::new();

#[test]
fn a_commit_and_a_trim_each_signal_once_and_a_trim_of_nothing_does_not() {
    let (_, pool) = pool_with(|builder| builder);
    assert_eq!(signals(&pool, || pool.reserve(PAGE).unwrap()), 1);
    assert_eq!([(); 2].map(|()| signals(&pool, || pool.trim(0).unwrap())), [1, 0]);
    assert_eq!(signals(&pool, || pool.reserve(PAGE).unwrap()), 1);
}

#[test]
fn a_block_for_a_plain_request_comes_by_the_fast_path() {
    let (_, pool) = pool_with(|builder| builder.member(Member::fixed(1024, 256, 2)));
    let queue = pool.queue().unwrap();
    drop([(); 2].map(|()| queue.alloc(1024).unwrap()));
    let fixed = pool.first.as_ref().expect("the first member has blocks");
    let is_fast = |request| pool.core.acquire_block(fixed, &request, &queue.now().into()).is_some();
    assert_eq!([1024, 1025].map(Request::new).map(is_fast), [true, false]);
}

#[test]
fn a_free_that_waits_for_two_known_queues_is_filed_at_once() {
    let (_, pool) = pool_with(|builder| builder);
    let [one, two] = [(); 2].map(|()| pool.queue().unwrap());
    let [_held, shared] = [&two, &one].map(|queue| queue.alloc(PAGE).unwrap());
    two.use_buffer(&shared).unwrap();
    drop(shared);
    let Kind::Heap(heap) = &pool.core.routes.first().shard(Lane::FIRST, PAGE).kind else {
        panic!("the member is a heap")
    };
    assert_eq!(heap.state.lock().with(|state| state.ranges.live()), 1);
}

#[test]
fn free_memory_is_within_reach_in_a_heap_or_a_slab_of_its_own_but_blocks_are_not_counted() {
    let members =
        [(Member::heap(), PAGE), (Member::direct(), PAGE), (Member::fixed(PAGE, 256, 1), 0)];
    for (member, bytes) in members {
        let (_, pool) = pool_with(|builder| builder.member(member));
        let queue = pool.queue().unwrap();
        drop(queue.alloc(PAGE).unwrap());
        pool.core.pending();
        let within = |known: &Frontier| {
            let reach = Reach::new(known, &Table);
            pool.core.shards().map(|it| it.allocator().within(&reach)).sum::<u64>()
        };
        assert_eq!([within(ANYONE), within(&queue.now().into())], [0, bytes]);
    }
}

#[test]
fn only_a_pool_with_a_recording_takes_the_recorders_path() {
    let (_, pool) = pool_with(|builder| builder);
    assert!(!pool.core.is_recording());
    let recording = pool.record_trace(std::io::sink()).unwrap();
    assert!(pool.core.is_recording());
    drop(recording);
    assert!(!pool.core.is_recording());
}

#[test]
fn a_device_forgets_the_pools_that_have_gone() {
    let (device, build) =
        (Device::new(Sim::new()), |it: &Device| Pool::builder(it).build().unwrap());
    (0..10).for_each(|_| drop(build(&device)));
    assert_eq!(build(&device).core.device.pools.lock().len(), 1);
}

#[test]
fn a_builder_shows_that_it_has_a_callback() {
    let builder = Pool::builder(&Device::new(Sim::new())).on_pressure(|_| {});
    assert!(format!("{builder:?}").contains("a callback"), "{builder:?}");
}
