//! How much memory graphs hold.

use fencepool::gpu::{Capture, GraphPool};
use fencepool::{Buffer, ErrorKind};

use crate::rig::{MIB, finish, on_both, write};

/// Two layers' worth at a time, as a forward pass has.
fn forward(capture: &Capture<'_>, size: u64) {
    let mut last = capture.alloc(size).unwrap();
    for _ in 0..4 {
        last = capture.alloc(size).unwrap();
    }
    drop(last);
}

fn apart(one: &Buffer, other: &Buffer) -> bool {
    one.address() + one.len() <= other.address() || other.address() + other.len() <= one.address()
}

on_both! {
    fn a_capture_of_growing_sizes_holds_only_the_largest(rig) {
        let pool = rig.pool_with(0, true).build().unwrap();
        let queue = pool.queue().unwrap();
        let grow = |it: &Capture<'_>| (1..=16).for_each(|size| drop(it.alloc(size * MIB).unwrap()));
        let (graph, ()) = queue.capture(grow).unwrap();
        assert_eq!((graph.private_bytes(), pool.stats().committed_bytes), (16 * MIB, 16 * MIB));
        drop(graph);
        assert_eq!(pool.stats().reserved_bytes, 0);
    }

    fn a_capture_splits_and_merges_what_it_has_dropped(rig) {
        let queue = rig.pool(0).build().unwrap().queue().unwrap();
        let (graph, ()) = queue.capture(|capture| {
            for parts in [1, 16, 2, 8, 1] {
                let live: Vec<_> = (0..parts).map(|_| capture.alloc(16 * MIB / parts).unwrap()).collect();
                assert!(live.windows(2).all(|pair| apart(&pair[0], &pair[1])));
            }
        }).unwrap();
        assert_eq!(graph.private_bytes(), 16 * MIB);
    }

    fn random_buffers_of_a_capture_are_aligned_apart_and_mapped(rig) {
        for (seed, pages) in [(1, true), (2, false)] {
            let queue = rig.pool_with(0, pages).build().unwrap().queue().unwrap();
            let (mut random, mut live, mut peak) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
            let (graph, ()) = queue.capture(|capture| for _ in 0..500 {
                let (size, alignment) = (4 * random.u64(1..MIB / 2), 1 << random.u8(2..13));
                let new = capture.alloc(fencepool::Request::new(size).alignment(alignment)).unwrap();
                assert!(new.address() % alignment == 0 && live.iter().all(|old| apart(old, &new)));
                write(&queue, new.address() + size - 4, 1);
                live.push(new);
                peak = peak.max(live.iter().map(Buffer::len).sum());
                if live.len() > 12 {
                    live.swap_remove(random.usize(..live.len()));
                }
            }).unwrap();
            assert!(graph.private_bytes() < 2 * peak, "{graph:?} for {peak}");
            graph.launch(&queue).unwrap();
            finish(&queue);
        }
    }

    fn graphs_that_share_a_pool_hold_what_the_largest_needs(rig) {
        let rising: Vec<u64> = (1..=16).collect();
        let falling = rising.iter().rev().copied().collect();
        for (batches, pages) in [(rising, true), (falling, rig.pick(true, false))] {
            let pool = rig.pool_with(0, pages).build().unwrap();
            let (queue, memory) = (pool.queue().unwrap(), GraphPool::new());
            // SAFETY: no buffer outlives its capture.
            let capture = |batch| unsafe { queue.capture_in(&memory, |it| forward(it, batch * MIB)) };
            let mut graphs: Vec<_> = batches.into_iter().map(|it| capture(it).unwrap()).collect();
            assert_eq!(memory.bytes(), 32 * MIB);
            drop(memory);
            graphs.truncate(1);
            assert_eq!(pool.stats().reserved_bytes, 32 * MIB);
            drop(graphs);
            assert_eq!(pool.stats().reserved_bytes, 0);
        }
    }

    fn a_later_capture_leaves_a_live_buffer_alone_and_stays_on_one_queue(rig) {
        let pool = rig.pool(0).build().unwrap();
        let (a, b, memory) = (pool.queue().unwrap(), pool.queue().unwrap(), GraphPool::new());
        // SAFETY: nothing is launched.
        let capture = |queue: &fencepool::Queue| unsafe { queue.capture_in(&memory, |it| it.alloc(MIB).unwrap()) };
        let (first, second) = (capture(&a).unwrap(), capture(&a).unwrap());
        assert!(apart(&first.1, &second.1));
        let error = capture(&b).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("of its own"));
        finish(&b);
    }

    fn a_buffer_that_outlives_its_graph_keeps_its_memory(rig) {
        let queue = rig.pool(0).build().unwrap().queue().unwrap();
        let (graph, output) = queue.capture(|capture| {
            let output = capture.alloc(MIB).unwrap();
            write(&queue, output.address(), 7);
            output
        }).unwrap();
        graph.launch(&queue).unwrap();
        drop(graph);
        write(&queue, queue.alloc(MIB).unwrap().address(), 1);
        let witness = rig.read(&queue, output.address());
        finish(&queue);
        assert_eq!(witness.saw(), 7);
    }
}
