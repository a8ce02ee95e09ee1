//! Graph capture. The double reports any call that would break one.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::Duration;

use fencepool::{Deadline, DeviceWait, ErrorKind, Queue, Request};

use crate::rig::{MIB, UNKNOWN, finish, on_both, write};

on_both! {
    fn a_capture_survives_another_queue_running_short(rig) {
        let pool = rig.pool(0).budget(6 * MIB).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let stall = rig.stall(a.stream());
        // One free is behind an event from before the capture, and one is in the open epoch.
        let early = [a.alloc(2 * MIB).unwrap(), a.alloc(2 * MIB).unwrap()];
        write(&a, early[1].address(), 1);
        let witness = rig.read(&a, early[1].address());
        let [first, second] = early;
        drop(first);
        let before = a.record().unwrap();
        drop(second);
        let (graph, (private, taken)) = a.capture(|capture| {
            let private = capture.alloc(Request::new(2 * MIB).device_wait(DeviceWait::Never)).unwrap();
            write(&a, private.address(), 7);
            assert!(!before.is_complete().unwrap());
            let taken = thread::scope(|threads| {
                let short = threads.spawn(|| {
                    pool.trim(0).unwrap();
                    let taken = [(); 2].map(|()| b.alloc(2 * MIB).unwrap());
                    taken.iter().for_each(|buffer| write(&b, buffer.address(), 2));
                    taken
                });
                short.join().unwrap()
            });
            (private.address(), taken)
        }).unwrap();
        thread::sleep(Duration::from_millis(20));
        drop(stall);
        finish(&b);
        finish(&a);
        assert!(taken.iter().all(|buffer| buffer.address() != private));
        // The graph's buffer was dropped in the capture, and still nobody gets it.
        let at_once = Request::new(256).deadline(Deadline::NOW);
        assert_eq!(b.alloc(at_once).unwrap_err().kind(), ErrorKind::TimedOut);
        pool.trim(0).unwrap();
        graph.launch(&a).unwrap();
        let result = rig.read(&a, private);
        finish(&a);
        assert_eq!(result.saw(), 7);
        assert_eq!(witness.saw(), 1);
    }

    fn a_graphs_memory_is_reused_only_after_its_last_launch(rig) {
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let input = b.alloc(2 * MIB).unwrap();
        let address = input.address();
        write(&b, address, 1);
        let (graph, witness) = a.capture(|capture| {
            capture.keep(&input).unwrap();
            rig.read(&a, address)
        }).unwrap();
        drop(input);
        let stall = rig.stall(a.stream());
        graph.launch(&a).unwrap();
        drop(graph);
        write(&b, b.alloc(2 * MIB).unwrap().address(), 2);
        thread::sleep(Duration::from_millis(20));
        drop(stall);
        finish(&b);
        assert_eq!(witness.saw(), 1);
    }

    fn a_wait_that_the_pool_adds_during_a_capture_orders_the_launch(rig) {
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let buffer = b.alloc(2 * MIB).unwrap();
        write(&b, buffer.address(), 1);
        let stall = rig.stall(b.stream());
        let witness = rig.read(&b, buffer.address());
        drop(buffer);
        let (graph, ()) =
            a.capture(|capture| write(&a, capture.alloc(2 * MIB).unwrap().address(), 2)).unwrap();
        graph.launch(&a).unwrap();
        thread::sleep(Duration::from_millis(20));
        drop(stall);
        finish(&a);
        assert_eq!(witness.saw(), 1);
    }

    fn a_queue_that_inherits_an_id_is_a_stranger_to_the_graph(rig) {
        let pool = rig.pool(0).build().unwrap();
        let first = pool.queue().unwrap();
        let (graph, ()) = first.capture(|capture| drop(capture.alloc(4096).unwrap())).unwrap();
        let (id, mut others) = (first.now().timeline(), Vec::new());
        drop(first);
        // An id is handed on once its work has completed, so one of these gets it, if any does.
        while others.len() < 20 && others.last().is_none_or(|it: &Queue| it.now().timeline() != id) {
            thread::sleep(Duration::from_millis(5));
            others.push(pool.queue().unwrap());
        }
        for queue in &others {
            assert_eq!(graph.launch(queue).unwrap_err().kind(), ErrorKind::Invalid);
        }
    }

    fn what_the_queue_itself_allocates_or_uses_stays_with_the_graph(rig) {
        let pool = rig.pool(0).build().unwrap();
        let queue = pool.queue().unwrap();
        let input = queue.alloc(4096).unwrap();
        let (graph, ()) = queue.capture(|_| {
            queue.use_buffer(&input).unwrap();
            write(&queue, input.address(), 1);
            write(&queue, queue.alloc(4096).unwrap().address(), 1);
        }).unwrap();
        drop(input);
        let later = [(); 2].map(|()| queue.alloc(4096).unwrap());
        later.iter().for_each(|buffer| write(&queue, buffer.address(), 7));
        graph.launch(&queue).unwrap();
        let seen = later.each_ref().map(|buffer| rig.read(&queue, buffer.address()));
        finish(&queue);
        assert_eq!(seen.map(|witness| witness.saw()), [7; 2]);
        drop((graph, later));
        assert_eq!(pool.stats().reserved_bytes, 0);
    }

    fn a_capture_does_not_reuse_what_another_queue_used_or_another_pool_gave(rig) {
        let (pool, other) = (rig.pool(0).build().unwrap(), rig.pool(0).build().unwrap());
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let (graph, ()) = a.capture(|_| {
            b.use_buffer(&a.alloc(MIB).unwrap()).unwrap();
            drop(a.enqueue().pool(&other).alloc(MIB).unwrap());
            drop(a.alloc(MIB).unwrap());
        }).unwrap();
        assert_eq!(graph.private_bytes(), 3 * MIB);
    }

    fn a_capture_reuses_what_it_has_dropped_and_nothing_else(rig) {
        let queue = rig.pool(0).build().unwrap().queue().unwrap();
        let (graph, ()) = queue.capture(|capture| {
            let mut last = capture.alloc(MIB).unwrap();
            for size in (0..100).map(|round| MIB - round) {
                let next = capture.alloc(size).unwrap();
                assert!(next.address() != last.address() && next.len() == size);
                last = next;
            }
            assert!(capture.alloc(0).unwrap().is_empty());
            assert!(capture.alloc(Request::new(MIB).alignment(0)).is_err());
        }).unwrap();
        assert_eq!(graph.private_bytes(), 2 * MIB);
    }

    fn what_a_capture_cannot_do_is_an_error_that_leaves_it_valid(rig) {
        let pool = rig.pool(0).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let (earlier, ()) = a.capture(|_| ()).unwrap();
        let (graph, kinds) = a.capture(|_| {
            [
                a.record().map(drop),
                a.synchronize(Deadline::NEVER),
                a.capture(|_| ()).map(drop),
                earlier.launch(&a),
                // SAFETY: it does nothing.
                unsafe { a.gpu_stream().unwrap().call_host(|| ()) },
            ]
            .map(|result| result.unwrap_err().kind())
        }).unwrap();
        assert_eq!(kinds, [ErrorKind::Invalid; 5]);
        assert_eq!(graph.launch(&b).unwrap_err().kind(), ErrorKind::Invalid);
        graph.launch(&a).unwrap();
        finish(&a);
        let host = fencepool::Device::host().queue().unwrap();
        assert_eq!(host.capture(|_| ()).unwrap_err().kind(), ErrorKind::Unsupported);
    }

    fn a_capture_that_panics_or_fails_leaves_its_queue_usable(rig) {
        let pool = rig.pool(0).build().unwrap();
        let queue = pool.queue().unwrap();
        let panics = || queue.capture(|capture| resume_unwind(Box::new(capture.alloc(MIB).is_ok())));
        assert!(catch_unwind::<_, fencepool::Result<(_, ())>>(AssertUnwindSafe(panics)).is_err());
        finish(&queue);
        for step in ["StreamBeginCapture", "GraphInstantiateWithFlags"] {
            rig.fail(step, 0, UNKNOWN);
            let error = queue.capture(|capture| drop(capture.alloc(MIB))).unwrap_err();
            assert!(error.to_string().contains(step), "{error}");
            finish(&queue);
        }
        assert_eq!(pool.stats().reserved_bytes, 0);
    }

    fn a_queue_fails_if_it_cannot_rejoin_its_order_after_a_capture(rig) {
        let queue = rig.pool(0).build().unwrap().queue().unwrap();
        assert!(queue.capture(|_| rig.fail("StreamWaitEvent", 0, UNKNOWN)).is_err());
        assert!(queue.alloc(256).unwrap_err().to_string().contains("StreamWaitEvent"));
    }
}
