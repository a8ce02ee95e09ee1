//! Pools and queues on each driver, in the situations where other pools have gone wrong.

use std::ffi::c_void;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use fencepool::backend::cuda::Cuda;
use fencepool::backend::hip::Hip;
use fencepool::{
    Deadline, DeviceWait, Error, ErrorKind, Member, Pool, Properties, Queue, Request, Semaphore,
};

use crate::rig::{
    MIB, OUT_OF_MEMORY, PATIENCE, Rig, UNKNOWN, Vendor, Witness, eventually, finish, on_both, write,
};

/// Frees a buffer on a stalled queue, which has yet to read the 1 that it wrote there.
fn free_with_a_read_pending(rig: &Rig, queue: &Queue, size: u64) -> (u64, Witness) {
    let buffer = queue.alloc(size).unwrap();
    write(queue, buffer.address(), 1);
    (buffer.address(), rig.read(queue, buffer.address()))
}

/// Gives a stream that is not held up the time to overtake one that is.
fn let_it_run() {
    thread::sleep(Duration::from_millis(20));
}

fn on_the_host(size: u64) -> Request {
    Request::new(size).device_wait(DeviceWait::Never)
}

fn assert_balanced(pool: &Pool) {
    let stats = pool.stats();
    let sum = stats.reserved_bytes + stats.free_bytes + stats.quarantined_bytes;
    assert_eq!(sum, stats.committed_bytes, "{stats:?}");
}

on_both! {
    fn steady_reuse_makes_no_driver_call_but_to_ask_about_a_capture(rig) {
        for (device, queries) in [(rig.trusting_device(), 0), (rig.device(0, true), 1)] {
            let queue = Pool::builder(&device).build().unwrap().queue().unwrap();
            let sizes = [256, 4096, 1000, MIB, 0];
            drop(sizes.map(|size| queue.alloc(size).unwrap()));
            let pairs = rig.queries_and_other_calls(|| {
                for size in sizes.into_iter().cycle().take(50_000) {
                    queue.free(queue.alloc(size).unwrap());
                }
            });
            assert_eq!(pairs, (50_000 * queries, 0));
            let buffer = queue.alloc(256).unwrap();
            let used = rig.queries_and_other_calls(|| queue.use_buffer(&buffer).unwrap());
            assert_eq!(used, (queries, 0));
            assert_eq!(rig.queries_and_other_calls(|| drop(buffer)), (0, 0));
        }
    }

    fn a_queue_that_waits_for_a_failed_one_fails(rig) {
        rig.may_leak(&["host_bytes"]);
        let pools = [0, 1].map(|device| rig.pool(device).build().unwrap());
        let [a, early, b, c] = [0, 0, 0, 1].map(|device| pools[device].queue().unwrap());
        let [good, bad] = [(); 2].map(|()| Semaphore::new(0).unwrap());
        a.wait_for(&good.at(1)).unwrap();
        early.wait(&a.record().unwrap()).unwrap();
        a.wait_for(&bad.at(1)).unwrap();
        let before_the_wait = b.record().unwrap();
        b.wait(&a.record().unwrap()).unwrap();
        c.wait(&b.record().unwrap()).unwrap();
        good.signal(1).unwrap();
        finish(&early);
        bad.fail(Error::new(ErrorKind::Failed, "A's input never came"));
        before_the_wait.synchronize(Deadline::after(PATIENCE)).unwrap();
        for queue in [c, b, a] {
            let error = queue.synchronize(Deadline::after(PATIENCE)).unwrap_err();
            assert_eq!(error.to_string(), "A's input never came");
        }
        finish(&early);
    }

    fn a_new_stream_with_an_old_handle_inherits_nothing(rig) {
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let old = pool.queue().unwrap();
        let (handle, stall) = (old.gpu_stream().unwrap().handle(), rig.stall(old.stream()));
        let (address, witness) = free_with_a_read_pending(rig, &old, 2 * MIB);
        let last = old.record().unwrap();
        drop(old);
        let new = pool.queue().unwrap();
        // On HIP the old stream is kept for its events, so its handle is not free yet.
        assert_eq!(new.gpu_stream().unwrap().handle() == handle, rig.vendor == Vendor::Cuda);
        let buffer = new.alloc(2 * MIB).unwrap();
        assert_eq!(buffer.address(), address);
        write(&new, address, 2);
        let_it_run();
        drop(stall);
        finish(&new);
        assert!(last.is_complete().unwrap());
        assert_eq!(witness.saw(), 1);
    }

    fn the_per_thread_stream_is_refused_where_events_need_their_stream(rig) {
        let handle = std::ptr::without_provenance_mut::<c_void>(2);
        let stream = match rig.vendor {
            // SAFETY: a default stream is never destroyed.
            Vendor::Cuda => unsafe { Cuda::new(0).unwrap().borrow_stream(handle) },
            // SAFETY: the same.
            Vendor::Hip => unsafe { Hip::new(0).unwrap().borrow_stream(handle) },
        };
        let refusal = stream.err().map(|it| (it.kind(), it.to_string().contains("create a stream")));
        assert_eq!(refusal, rig.pick(None, Some((ErrorKind::Invalid, true))));
    }

    fn trim_leaves_another_device_current(rig) {
        for pages in [false, true] {
            let pool = rig.pool_with(0, pages).build().unwrap();
            let queue = pool.queue().unwrap();
            drop(queue.alloc(8 * MIB).unwrap());
            finish(&queue);
            thread::scope(|threads| {
                threads.spawn(|| {
                    let _context = rig.make_current(1);
                    pool.trim(0).unwrap();
                    assert_eq!(rig.current_device(), Some(1));
                });
            });
            assert_eq!((pool.stats().committed_bytes, rig.taken("device_bytes")), (0, 0));
        }
    }

    fn memory_behind_a_failed_record_is_quarantined(rig) {
        rig.may_leak(&["device_bytes", "reservations"]);
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        drop(a.alloc(2 * MIB).unwrap());
        rig.fail("EventRecord", 0, UNKNOWN);
        assert_eq!(b.alloc(2 * MIB).unwrap_err().kind(), ErrorKind::Quarantined);
        assert!(a.alloc(256).unwrap_err().to_string().contains("EventRecord"));
        pool.trim(0).unwrap();
        assert_eq!((pool.stats().quarantined_bytes, rig.taken("device_bytes")), (2 * MIB, 2 * MIB));
        assert_balanced(&pool);
    }

    /// The double reports a driver call from a host function, and a wait would be for the test.
    fn a_buffer_is_dropped_in_a_host_function_while_another_thread_acquires(rig) {
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b, c) = (pool.queue().unwrap(), pool.queue().unwrap(), pool.queue().unwrap());
        for round in 0..200 {
            let buffer = a.alloc(2 * MIB).unwrap();
            if round % 2 == 0 {
                b.use_buffer(&buffer).unwrap();
            }
            thread::scope(|threads| {
                threads.spawn(|| drop(b.alloc(2 * MIB).unwrap()));
                // SAFETY: dropping a buffer is allowed there.
                unsafe { c.gpu_stream().unwrap().call_host(move || drop(buffer)).unwrap() };
            });
        }
        // The last buffer of a pool that has gone.
        let (buffer, other) = (a.alloc(MIB).unwrap(), rig.pool(0).build().unwrap().queue().unwrap());
        drop((a, b, c, pool));
        // SAFETY: as above.
        unsafe { other.gpu_stream().unwrap().call_host(move || drop(buffer)).unwrap() };
        finish(&other);
    }

    fn hand_overs_keep_events_bounded(rig) {
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let queues = [pool.queue().unwrap(), pool.queue().unwrap()];
        let mut most = 0;
        for round in 0..100_000 {
            drop(queues[round % 2].alloc(2 * MIB).unwrap());
            most = most.max(rig.taken("events"));
        }
        assert!((1..=256).contains(&most), "{most} events");
        assert_eq!(pool.stats().commits, 1);
    }

    fn events_are_recycled(rig) {
        let queue = rig.pool(0).build().unwrap().queue().unwrap();
        let before = rig.calls("EventCreate") + rig.calls("EventCreateWithFlags");
        (0..100).for_each(|_| finish(&queue));
        let made = rig.calls("EventCreate") + rig.calls("EventCreateWithFlags") - before;
        assert!((1..10).contains(&made), "{made} events");
    }

    fn a_growth_that_fails_at_its_third_page_is_rolled_back(rig) {
        // Access is set once, for the whole run.
        for (step, skip) in [("MemCreate", 2), ("MemMap", 2), ("MemSetAccess", 0)] {
            let pool = rig.pool_with(0, true).build().unwrap();
            let queue = pool.queue().unwrap();
            rig.fail(step, skip, UNKNOWN);
            assert!(queue.alloc(8 * MIB).unwrap_err().to_string().contains(step));
            assert_eq!((pool.stats().committed_bytes, rig.taken("device_bytes")), (0, 0));
            // This one is waited out.
            rig.fail(step, skip, OUT_OF_MEMORY);
            write(&queue, queue.alloc(8 * MIB).unwrap().address() + 8 * MIB - 4, 1);
            assert_eq!(rig.taken("device_bytes"), 8 * MIB);
            drop(queue);
            pool.close(Deadline::after(PATIENCE)).unwrap();
        }
    }

    fn memory_that_its_queue_took_back_is_still_ordered_for_others(rig) {
        let pinned = Member::heap().properties(Properties::HOST);
        let pool = rig.pool(0).member(pinned).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        for by_the_cpu in [false, true] {
            let stall = rig.stall(a.stream());
            let (address, witness) = free_with_a_read_pending(rig, &a, MIB);
            let again = a.alloc(MIB).unwrap();
            assert_eq!(again.address(), address);
            thread::scope(|threads| {
                threads.spawn(|| match by_the_cpu {
                    true => again.with_bytes(Deadline::after(PATIENCE), |bytes| bytes.fill(2)).unwrap(),
                    false => b.use_buffer(&again).map(|()| write(&b, address, 2)).unwrap(),
                });
                let_it_run();
                drop(stall);
            });
            finish(&a);
            finish(&b);
            assert_eq!(witness.saw(), 1);
        }
    }

    fn a_request_waits_out_a_driver_that_has_no_memory(rig) {
        for request in [Request::new(6 * MIB), on_the_host(6 * MIB), on_the_host(8 * MIB)] {
            rig.limit_memory(8 * MIB);
            let pool = rig.pool(0).build().unwrap();
            let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
            let stall = rig.stall(b.stream());
            let (_, witness) = free_with_a_read_pending(rig, &b, 6 * MIB);
            thread::scope(|threads| {
                threads.spawn(|| write(&a, a.alloc(request).unwrap().address(), 2));
                let_it_run();
                drop(stall);
            });
            drop((a, b));
            pool.close(Deadline::after(PATIENCE)).unwrap();
            assert_eq!(witness.saw(), 1);
        }
    }

    fn a_blocked_request_keeps_its_deadline_and_then_wakes_on_progress(rig) {
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let stall = rig.stall(a.stream());
        drop(a.alloc(2 * MIB).unwrap());
        let (start, timeout, before) = (Instant::now(), Duration::from_millis(300), rig.calls("EventQuery"));
        let error = b.alloc(on_the_host(MIB).deadline(Deadline::after(timeout))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(start.elapsed() >= timeout);
        let queries = u128::from(rig.calls("EventQuery") - before);
        assert!(queries <= 200 + start.elapsed().as_millis() / 5, "{queries}");
        thread::scope(|threads| {
            threads.spawn(|| drop(b.alloc(on_the_host(MIB)).unwrap()));
            let_it_run();
            drop(stall);
        });
    }

    fn a_blocked_request_wakes_on_a_fault(rig) {
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let _stall = rig.stall(a.stream());
        drop(a.alloc(2 * MIB).unwrap());
        let (tell, told) = mpsc::channel();
        thread::scope(|threads| {
            threads.spawn(|| tell.send(b.alloc(on_the_host(MIB)).unwrap_err()).unwrap());
            eventually("the request blocked", || pool.stats().stalls > 0);
            rig.fault();
        });
        assert_eq!(told.recv().unwrap().kind(), ErrorKind::Quarantined);
        assert!(a.synchronize(Deadline::NEVER).unwrap_err().to_string().contains("(700)"));
        assert_balanced(&pool);
    }

    fn a_gpu_queue_and_a_host_queue_wait_for_each_other(rig) {
        rig.may_leak(&["host_bytes"]);
        let gpu = rig.pool(0).build().unwrap().queue().unwrap();
        let host = fencepool::Device::host().queue().unwrap();
        let (go, gate) = mpsc::channel::<()>();
        host.submit([], move |[]| gate.recv().unwrap()).unwrap();
        gpu.wait(&host.record().unwrap()).unwrap();
        host.wait(&gpu.record().unwrap()).unwrap();
        let_it_run();
        assert!(!gpu.record().unwrap().is_complete().unwrap());
        go.send(()).unwrap();
        finish(&host);
    }
}
