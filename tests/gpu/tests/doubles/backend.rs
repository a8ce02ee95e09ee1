//! The two halves of each backend, with no pool above them.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use fencepool::backend::cuda::Cuda;
use fencepool::backend::hip::Hip;
use fencepool::backend::{Marker, Stream};
use fencepool::{Caching, ErrorKind, Properties, Result, Visibility};

use crate::rig::{MIB, OUT_OF_MEMORY, PATIENCE, Rig, UNKNOWN, Vendor, eventually, gpu, on_both};

fn mark(stream: &dyn Stream) -> Arc<dyn Marker> {
    let marker = stream.marker().unwrap();
    stream.record(&*marker).unwrap();
    marker
}

fn notified(marker: Arc<dyn Marker>) -> Receiver<Result<()>> {
    let (tell, told) = mpsc::channel();
    marker.notify(Box::new(move |outcome| drop(tell.send(outcome))));
    told
}

fn finish(stream: &dyn Stream) {
    notified(mark(stream)).recv_timeout(PATIENCE).unwrap().unwrap();
}

on_both! {
    fn each_kind_of_memory_is_written_by_the_device(rig) {
        let backend = rig.backend(0);
        let stream = backend.stream().unwrap();
        let upload = Properties::new(Visibility::Upload).with_caching(Caching::Uncached);
        for wanted in [Properties::DEVICE, Properties::HOST, Properties::SHARED, upload] {
            let memory = backend.memory(wanted).unwrap();
            assert!(memory.properties().satisfies(wanted));
            let slab = memory.allocate(1000).unwrap();
            assert_eq!(slab.host_pointer().is_some(), wanted != Properties::DEVICE);
            let mut back = [0u32; 250];
            // SAFETY: the slab has 1,000 bytes, and is released after the stream has finished.
            unsafe {
                gpu(&*stream).fill(slab.address().unwrap(), 7, 250).unwrap();
                gpu(&*stream).copy(back.as_mut_ptr() as u64, slab.address().unwrap(), 1000).unwrap();
                finish(&*stream);
                assert!(slab.host_pointer().is_none_or(|host| host.add(996).read() == 7));
                memory.release(slab).unwrap();
            }
            assert_eq!(back, [7; 250]);
        }
    }

    fn what_the_device_lacks_is_unsupported_or_falls_back(rig) {
        for ability in ["pages", "managed", "wait_value"] {
            rig.set(ability, 0);
        }
        let backend = rig.backend_with(0, true);
        assert_eq!(backend.memory(Properties::DEVICE).unwrap().page_size(), None);
        assert_eq!(backend.memory(Properties::SHARED).unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(backend.stream().unwrap().hold().err().unwrap().kind(), ErrorKind::Unsupported);
    }

    fn only_cuda_has_pages_by_default(rig) {
        let memory = rig.backend(0).memory(Properties::ANY).unwrap();
        assert_eq!(memory.page_size(), rig.pick(Some(2 * MIB), None));
    }

    fn a_page_that_fails_at_any_step_is_rolled_back(rig) {
        let memory = rig.backend_with(0, true).memory(Properties::DEVICE).unwrap();
        let range = memory.reserve(8 * MIB).unwrap();
        // SAFETY: the page lies in the range, and nothing touches it.
        unsafe {
            for step in ["MemCreate", "MemMap", "MemSetAccess"] {
                rig.fail(step, 0, OUT_OF_MEMORY);
                let error = memory.commit(&range, 2 * MIB).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                assert!(error.to_string().contains(step), "{error}");
                assert_eq!(rig.taken("device_bytes"), 0);
            }
            memory.commit(&range, 2 * MIB).unwrap();
            assert_eq!(rig.taken("device_bytes"), 2 * MIB);
            memory.decommit(&range, 2 * MIB).unwrap();
            memory.unreserve(range).unwrap();
        }
    }

    fn a_marker_is_never_complete_without_a_record_that_succeeded(rig) {
        let stream = rig.backend(0).stream().unwrap();
        assert!(stream.marker().unwrap().query().is_err());
        for step in ["EventRecord", "StreamIsCapturing"] {
            let marker = mark(&*stream);
            eventually("it completed", || marker.query().unwrap());
            rig.fail(step, 0, UNKNOWN);
            assert!(stream.record(&*marker).is_err());
            assert!(marker.query().is_err());
            assert!(stream.wait(&*marker).is_err());
            assert!(notified(marker).recv().unwrap().is_err());
        }
    }

    fn recording_a_pending_marker_again_leaves_earlier_waits_as_they_were(rig) {
        let backend = rig.backend(0);
        let (a, b) = (backend.stream().unwrap(), backend.stream().unwrap());
        let first = rig.stall(&*a);
        let marker = mark(&*a);
        b.wait(&*marker).unwrap();
        let _second = rig.stall(&*a);
        a.record(&*marker).unwrap();
        let behind = mark(&*b);
        assert!(!behind.query().unwrap());
        drop(first);
        finish(&*b);
        assert!(!marker.query().unwrap());
    }

    fn a_marker_outlives_its_stream(rig) {
        let stream = rig.backend(0).stream().unwrap();
        let stall = rig.stall(&*stream);
        let marker = mark(&*stream);
        drop(stream);
        assert!(!marker.query().unwrap());
        drop(stall);
        notified(marker).recv_timeout(PATIENCE).unwrap().unwrap();
    }

    fn a_wait_crosses_devices_and_leaves_the_thread_as_it_was(rig) {
        let before = rig.current_device();
        let (a, b) = (rig.backend(0).stream().unwrap(), rig.backend(1).stream().unwrap());
        let stall = rig.stall(&*a);
        b.wait(&*mark(&*a)).unwrap();
        assert!(!mark(&*b).query().unwrap());
        drop(stall);
        finish(&*b);
        drop((a, b));
        assert_eq!(rig.current_device(), before);
    }

    fn a_fault_tells_every_waiter_and_sticks(rig) {
        let backend = rig.backend(0);
        let streams = [backend.stream().unwrap(), backend.stream().unwrap()];
        let _stalls = [rig.stall(&*streams[0]), rig.stall(&*streams[1])];
        let waiters = [0, 0, 1].map(|at| notified(mark(&*streams[at])));
        rig.fault();
        for waiter in waiters {
            let error = waiter.recv_timeout(PATIENCE).unwrap().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Failed);
            assert!(error.to_string().contains("(700)"), "{error}");
        }
        assert!(streams[0].marker().unwrap_err().to_string().contains("(700)"));
        assert!(rig.backend(1).stream().is_ok());
    }

    fn the_monitor_sleeps_between_queries_and_asks_about_one_marker_a_stream(rig) {
        let stream = rig.backend(0).stream().unwrap();
        let stall = rig.stall(&*stream);
        let markers: Vec<_> = (0..100).map(|_| mark(&*stream)).collect();
        let waiters: Vec<_> = markers.into_iter().rev().map(notified).collect();
        thread::sleep(Duration::from_millis(200));
        let (start, before) = (Instant::now(), rig.calls("EventQuery"));
        thread::sleep(Duration::from_millis(200));
        // A loaded machine only makes it fewer.
        let queries = rig.calls("EventQuery") - before;
        assert!(u128::from(queries) <= 200 + start.elapsed().as_millis() / 5, "{queries}");
        drop(stall);
        waiters.iter().for_each(|waiter| waiter.recv_timeout(PATIENCE).unwrap().unwrap());
    }

    fn a_waiter_that_panics_or_calls_back_loses_no_other(rig) {
        let stream = rig.backend(0).stream().unwrap();
        let stall = rig.stall(&*stream);
        let marker = mark(&*stream);
        let ((tell, told), again) = (mpsc::channel(), stream.clone());
        marker.clone().notify(Box::new(|_| std::panic::resume_unwind(Box::new(()))));
        marker.notify(Box::new(move |_| drop(tell.send(notified(mark(&*again))))));
        drop(stall);
        told.recv_timeout(PATIENCE).unwrap().recv_timeout(PATIENCE).unwrap().unwrap();
    }

    fn holds_end_in_any_order_and_do_not_hold_each_other(rig) {
        rig.may_leak(&["host_bytes"]);
        let backend = rig.backend(0);
        let (a, b) = (backend.stream().unwrap(), backend.stream().unwrap());
        let (first, between, second) = (a.hold().unwrap(), mark(&*a), a.hold().unwrap());
        second(Ok(()));
        // This takes the word that the second hold has just given up.
        let (third, after) = (b.hold().unwrap(), mark(&*b));
        thread::sleep(Duration::from_millis(20));
        assert!(!between.query().unwrap() && !after.query().unwrap());
        third(Ok(()));
        finish(&*b);
        assert!(!between.query().unwrap());
        // SAFETY: ending a hold makes no driver call, which the double would report.
        unsafe { gpu(&*b).call_host(move || first(Ok(()))).unwrap() };
        finish(&*a);
    }

    /// The double reports a free that could wait for a held stream.
    fn a_slab_released_during_a_hold_goes_back_after_it(rig) {
        rig.may_leak(&["host_bytes"]);
        let backend = rig.backend_with(0, false);
        let (memory, stream) = (backend.memory(Properties::DEVICE).unwrap(), backend.stream().unwrap());
        let hold = stream.hold().unwrap();
        for size in [4, 4, 4].map(|size| size * MIB) {
            // SAFETY: nothing has touched it.
            unsafe { memory.release(memory.allocate(size).unwrap()).unwrap() };
        }
        drop(backend.stream().unwrap());
        assert_eq!(rig.taken("device_bytes"), 4 * MIB);
        hold(Ok(()));
        eventually("the slab went back", || rig.taken("device_bytes") == 0);
    }

    fn frees_race_holds_without_waiting_for_one(rig) {
        rig.may_leak(&["host_bytes"]);
        let backend = rig.backend_with(0, false);
        let (memory, stream) = (backend.memory(Properties::DEVICE).unwrap(), backend.stream().unwrap());
        let start = Barrier::new(2);
        thread::scope(|threads| {
            threads.spawn(|| {
                start.wait();
                (0..300).for_each(|_| stream.hold().unwrap()(Ok(())));
            });
            start.wait();
            // SAFETY: nothing has touched it.
            (0..300).for_each(|_| unsafe { memory.release(memory.allocate(MIB).unwrap()).unwrap() });
        });
        finish(&*stream);
    }

    fn a_missing_device_is_named(rig) {
        let error = match rig.vendor {
            Vendor::Cuda => Cuda::new(2).unwrap_err(),
            Vendor::Hip => Hip::new(usize::MAX).unwrap_err(),
        };
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("the driver has 2"), "{error}");
    }
}

#[test]
fn a_marker_of_the_other_driver_is_unsupported() {
    let rig = Rig::new(Vendor::Cuda);
    let marker = mark(&*rig.backend(0).stream().unwrap());
    let stream = fencepool::backend::Backend::stream(&Hip::new(0).unwrap()).unwrap();
    assert_eq!(stream.wait(&*marker).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn hip_keeps_our_errors_out_of_the_threads_last_error() {
    let rig = Rig::new(Vendor::Hip);
    let backend = rig.backend(0);
    let stream = backend.stream().unwrap();
    let last_error = rig.function::<extern "C" fn() -> i32>("hipGetLastError");
    let _stall = rig.stall(&*stream);
    assert!(!mark(&*stream).query().unwrap());
    assert_eq!(last_error(), 0);
    assert!(backend.memory(Properties::DEVICE).unwrap().allocate(1 << 50).is_err());
    assert_eq!(last_error(), 0);
}
