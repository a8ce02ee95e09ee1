//! Captures that fork to other queues. The double runs each branch of a launch on its own thread.

use std::thread;
use std::time::Duration;

use fencepool::ErrorKind;

use crate::rig::{MIB, eventually, finish, on_both, write};

on_both! {
    fn branches_run_side_by_side_and_a_join_orders_them(rig) {
        let pool = rig.pool(0).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let (graph, (stall, beside, after)) = a.capture(|capture| {
            let (ours, theirs) = (capture.alloc(256).unwrap(), capture.alloc(256).unwrap());
            write(&a, theirs.address(), 1);
            b.join(&a).unwrap();
            b.use_buffer(&theirs).unwrap();
            let stall = rig.stall(b.stream());
            write(&b, theirs.address(), 2);
            write(&a, ours.address(), 3);
            let beside = rig.read(&a, ours.address());
            a.join(&b).unwrap();
            (stall, beside, rig.read(&a, theirs.address()))
        }).unwrap();
        finish(&b);
        graph.launch(&a).unwrap();
        eventually("the first branch ran", || beside.saw() == 3);
        drop(stall);
        finish(&a);
        assert_eq!(after.saw(), 2);
    }

    fn what_a_branch_drops_serves_another_only_after_a_join(rig) {
        let pool = rig.pool(0).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let (graph, ()) = a.capture(|_| {
            b.join(&a).unwrap();
            let theirs = b.alloc(MIB).unwrap().address();
            let both = a.alloc(MIB).unwrap();
            assert_ne!(both.address(), theirs);
            b.use_buffer(&both).unwrap();
            let shared = both.address();
            drop(both);
            let third = a.alloc(MIB).unwrap();
            assert!(![theirs, shared].contains(&third.address()));
            assert_eq!(b.alloc(MIB).unwrap().address(), theirs);
            a.join(&b).unwrap();
            let _again = [a.alloc(MIB).unwrap(), a.alloc(MIB).unwrap()];
        }).unwrap();
        assert_eq!(graph.private_bytes(), 3 * MIB);
    }

    fn a_branch_that_is_left_apart_is_joined_and_its_memory_waits_for_the_launch(rig) {
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let input = b.alloc(2 * MIB).unwrap();
        write(&b, input.address(), 1);
        let (graph, (stall, witness)) = a.capture(|_| {
            b.join(&a).unwrap();
            b.use_buffer(&input).unwrap();
            (rig.stall(b.stream()), rig.read(&b, input.address()))
        }).unwrap();
        graph.launch(&a).unwrap();
        drop((graph, input));
        write(&b, b.alloc(2 * MIB).unwrap().address(), 2);
        thread::sleep(Duration::from_millis(20));
        drop(stall);
        finish(&b);
        assert_eq!(witness.saw(), 1);
    }

    fn a_fork_that_cannot_be_is_an_error_that_leaves_the_capture_valid(rig) {
        let (pool, far) = (rig.pool(0).build().unwrap(), rig.pool(1).build().unwrap());
        let [a, b, c] = [(); 3].map(|()| pool.queue().unwrap());
        let far = far.queue().unwrap();
        let (graph, results) = a.capture(|_| {
            let (_, in_another) = b.capture(|_| b.join(&a)).unwrap();
            c.join(&a).unwrap();
            [in_another, far.join(&a), c.record().map(drop), c.capture(|_| ()).map(drop)]
        }).unwrap();
        assert_eq!(results.map(|it| it.unwrap_err().kind()), [ErrorKind::Invalid; 4]);
        graph.launch(&a).unwrap();
        [&a, &b, &c, &far].into_iter().for_each(finish);
    }

    fn a_branchs_queue_may_be_dropped_during_the_capture(rig) {
        let pool = rig.pool(0).build().unwrap();
        let a = pool.queue().unwrap();
        let (graph, output) = a.capture(|_| {
            let b = pool.queue().unwrap();
            b.join(&a).unwrap();
            let output = b.alloc(256).unwrap();
            write(&b, output.address(), 5);
            output
        }).unwrap();
        graph.launch(&a).unwrap();
        let witness = rig.read(&a, output.address());
        finish(&a);
        assert_eq!(witness.saw(), 5);
    }
}
