//! Captures that another library begins, without telling the pool.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use fencepool::{Buffer, Deadline, DeviceWait, ErrorKind, Queue, Request, Semaphore};

use crate::rig::{MIB, Rig, Vendor, eventually, finish, on_both, write};

type Raw = *mut c_void;

/// An executable graph, made with the driver's own calls.
pub struct Graph<'a>(&'a Rig, Raw);

fn stream(queue: &Queue) -> Raw {
    queue.gpu_stream().unwrap().handle()
}

impl Rig {
    fn raw<F: Copy>(&self, function: &str) -> F {
        self.function(&format!("{}{function}", self.pick("cu", "hip")))
    }

    /// Begins a capture in global mode, the strictest.
    pub fn begin_capture(&self, queue: &Queue) {
        let name = self.pick("StreamBeginCapture_v2", "StreamBeginCapture");
        let _context = self.make_current(0);
        assert_eq!(self.raw::<extern "C" fn(Raw, u32) -> i32>(name)(stream(queue), 0), 0);
    }

    /// It fails the test if the capture was broken.
    pub fn end_capture(&self, queue: &Queue) -> Graph<'_> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        let _context = self.make_current(0);
        let end = self.raw::<extern "C" fn(Raw, *mut Raw) -> i32>("StreamEndCapture");
        assert_eq!(end(stream(queue), &raw mut graph), 0);
        let make =
            self.raw::<extern "C" fn(*mut Raw, Raw, u64) -> i32>("GraphInstantiateWithFlags");
        assert_eq!(make(&raw mut executable, graph, 0), 0);
        assert_eq!(self.raw::<extern "C" fn(Raw) -> i32>("GraphDestroy")(graph), 0);
        Graph(self, executable)
    }
}

impl Graph<'_> {
    pub fn launch(&self, queue: &Queue) {
        let _context = self.0.make_current(0);
        let launch = self.0.raw::<extern "C" fn(Raw, Raw) -> i32>("GraphLaunch");
        assert_eq!(launch(self.1, stream(queue)), 0);
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        let _context = self.0.make_current(0);
        self.0.raw::<extern "C" fn(Raw) -> i32>("GraphExecDestroy")(self.1);
    }
}

/// HIP does not say when a graph has gone, so what it keeps is never given back.
fn hip_keeps_it_for_good(rig: &Rig) {
    rig.may_leak(rig.pick(&[], &["device_bytes", "host_bytes"]));
}

fn soon(size: u64) -> Request {
    Request::new(size).deadline(Deadline::after(Duration::from_millis(100)))
}

on_both! {
    fn a_foreign_graph_keeps_every_buffer_that_its_queue_made_or_used(rig) {
        hip_keeps_it_for_good(rig);
        let pool = rig.pool(0).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let [used, recorded, raw] = [(); 3].map(|()| a.alloc(4096).unwrap());
        let held = raw.clone().into_raw().unwrap();
        // So that the steady path has something to give.
        drop(a.alloc(4096).unwrap());
        rig.begin_capture(&a);
        a.use_buffer(&used).unwrap();
        a.record_use(&recorded);
        a.record_use_raw(held).unwrap();
        let reserve = || pool.allocate(4096, &Default::default()).unwrap();
        let made = [a.alloc(4096), a.adopt(reserve()), a.enqueue().alloc(4096)].map(Result::unwrap);
        let refused = a.borrow(&mut reserve(), |_| ()).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Invalid);
        let all = made.into_iter().chain([used, recorded, raw]).chain(a.alloc_many(4096, 1).unwrap());
        all.collect::<Vec<_>>().iter().for_each(|buffer| write(&a, buffer.address(), 1));
        // SAFETY: it is held, and this test's.
        unsafe { a.free_raw(held).unwrap() };
        drop(b.alloc(4 * MIB).unwrap());
        let graph = rig.end_capture(&a);

        let later: Vec<Buffer> = (0..20).map(|_| a.alloc(4096).unwrap()).collect();
        later.iter().for_each(|buffer| write(&a, buffer.address(), 7));
        graph.launch(&a);
        let seen: Vec<_> = later.iter().map(|buffer| rig.read(&a, buffer.address())).collect();
        finish(&a);
        finish(&b);
        assert!(seen.iter().all(|witness| witness.saw() == 7));
        drop(later);
        assert_eq!(pool.stats().reserved_bytes, 7 * 4096);
        drop(graph);
        if rig.vendor == Vendor::Cuda {
            eventually("the graph's memory came back", || pool.stats().reserved_bytes == 0);
        }
    }

    fn a_foreign_graph_keeps_its_memory_until_its_last_launch_has_run(rig) {
        hip_keeps_it_for_good(rig);
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        rig.begin_capture(&a);
        (0..10).for_each(|_| write(&a, a.alloc(2 * MIB).unwrap().address(), 1));
        let (graph, stall) = (rig.end_capture(&a), rig.stall(b.stream()));
        graph.launch(&b);
        drop(graph);
        assert_eq!(a.alloc(soon(MIB)).unwrap_err().kind(), ErrorKind::TimedOut);
        drop(stall);
        if rig.vendor == Vendor::Cuda {
            a.alloc(MIB).unwrap();
        }
        finish(&b);
    }

    /// No event can mark A's earlier work until the capture has ended.
    fn a_request_waits_out_a_foreign_capture_and_harms_nothing(rig) {
        use DeviceWait::{AfterGrowth, Never};
        let holds = rig.calls("StreamWaitValue64");
        for (recorded, wait) in [(false, AfterGrowth), (true, AfterGrowth), (false, Never)] {
            let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
            let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
            let (buffer, stall) = (a.alloc(2 * MIB).unwrap(), rig.stall(a.stream()));
            write(&a, buffer.address(), 1);
            let witness = rig.read(&a, buffer.address());
            drop(buffer);
            let before = recorded.then(|| a.record().unwrap());
            rig.begin_capture(&a);
            assert_eq!(a.record().unwrap_err().kind(), ErrorKind::Invalid);
            assert!(before.is_none_or(|event| !event.is_complete().unwrap()));
            let request = Request::new(2 * MIB).device_wait(wait);
            thread::scope(|threads| {
                let short = || write(&b, b.alloc(request).unwrap().address(), 2);
                let (short, calls) = (threads.spawn(short), rig.calls(""));
                thread::sleep(Duration::from_millis(50));
                assert!(rig.calls("") - calls < 5000, "the request does not sleep");
                drop((rig.end_capture(&a), stall));
                short.join().unwrap();
            });
            finish(&a);
            finish(&b);
            assert_eq!((witness.saw(), pool.stats().quarantined_bytes), (1, 0));
        }
        assert_eq!(rig.calls("StreamWaitValue64"), holds);
    }

    fn a_signal_in_a_foreign_capture_stands_for_the_work_before_it(rig) {
        rig.may_leak(&["host_bytes"]);
        let pool = rig.pool(0).build().unwrap();
        let (a, b, semaphore) = (pool.queue().unwrap(), pool.queue().unwrap(), Semaphore::new(0).unwrap());
        let stall = rig.stall(a.stream());
        rig.begin_capture(&a);
        a.signal(&semaphore.at(1)).unwrap();
        assert!(semaphore.at(1).gpu_event().is_err());
        b.wait_for(&semaphore.at(1)).unwrap();
        let graph = rig.end_capture(&a);
        let soon = Deadline::after(Duration::from_millis(50));
        assert_eq!(b.synchronize(soon).unwrap_err().kind(), ErrorKind::TimedOut);
        drop((graph, stall));
        finish(&b);
    }

    fn a_wait_in_a_foreign_capture_is_refused_and_leaves_it_valid(rig) {
        let pool = rig.pool(0).build().unwrap();
        let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
        let stall = rig.stall(b.stream());
        let event = b.record().unwrap();
        rig.begin_capture(&a);
        assert!(a.wait(&event).unwrap_err().to_string().contains("before the capture"));
        drop((rig.end_capture(&a), stall));
        a.wait(&event).unwrap();
        finish(&a);
    }

    fn a_capture_that_is_ended_behind_its_queues_back_keeps_its_memory(rig) {
        rig.may_leak(&["device_bytes", "reservations", "streams"]);
        let pool = rig.pool(0).budget(2 * MIB).build().unwrap();
        let (a, b, mut taken) = (pool.queue().unwrap(), pool.queue().unwrap(), None);
        let ended = a.capture(|_| {
            write(&a, a.alloc(2 * MIB).unwrap().address(), 1);
            taken = Some(rig.end_capture(&a));
        });
        assert!(ended.unwrap_err().to_string().contains("ended elsewhere"));
        assert!(b.alloc(soon(MIB)).is_err());
        assert_eq!(pool.stats().reserved_bytes, 2 * MIB);
    }
}
