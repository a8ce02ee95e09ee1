//! Timepoints as the drivers' own events, used as a program that calls the driver itself would.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;
use std::time::Duration;

use fencepool::backend::Marker;
use fencepool::backend::cuda::Cuda;
use fencepool::backend::hip::Hip;
use fencepool::{Deadline, Device, ErrorKind, Queue, Result, Semaphore};

use crate::rig::{PATIENCE, Rig, UNKNOWN, Vendor, eventually, finish, on_both, write};

type Raw = *mut c_void;

/// An event of the user's, which is destroyed when this is dropped.
struct UserEvent(Raw, extern "C" fn(Raw) -> c_int);

// SAFETY: any thread may destroy an event.
unsafe impl Send for UserEvent {}

impl Drop for UserEvent {
    fn drop(&mut self) {
        assert_eq!(self.1(self.0), 0);
    }
}

fn handle(queue: &Queue) -> Raw {
    queue.gpu_stream().unwrap().handle()
}

fn record(rig: &Rig, on: &Queue) -> UserEvent {
    const DISABLE_TIMING: c_uint = 2;
    let create = rig.pick("cuEventCreate", "hipEventCreateWithFlags");
    let create = rig.function::<extern "C" fn(*mut Raw, c_uint) -> c_int>(create);
    let record = rig.pick("cuEventRecord", "hipEventRecord");
    let record = rig.function::<extern "C" fn(Raw, Raw) -> c_int>(record);
    let mut event = std::ptr::null_mut();
    assert_eq!(create(&raw mut event, DISABLE_TIMING), 0);
    assert_eq!(record(event, handle(on)), 0);
    UserEvent(event, rig.function(rig.pick("cuEventDestroy_v2", "hipEventDestroy")))
}

fn wait(rig: &Rig, queue: &Queue, event: Raw) {
    let wait = rig.pick("cuStreamWaitEvent", "hipStreamWaitEvent");
    let wait = rig.function::<extern "C" fn(Raw, Raw, c_uint) -> c_int>(wait);
    assert_eq!(wait(handle(queue), event, 0), 0);
}

fn borrow(rig: &Rig, event: Raw, owner: impl Send + 'static) -> Result<Arc<dyn Marker>> {
    match rig.vendor {
        // SAFETY: the double reports an event that has gone.
        Vendor::Cuda => unsafe { Cuda::new(0)?.borrow_event(event, owner) },
        // SAFETY: the same.
        Vendor::Hip => unsafe { Hip::new(0)?.borrow_event(event, owner) },
    }
}

fn import(rig: &Rig, semaphore: &Semaphore, value: u64, on: &Queue) -> Result<()> {
    let event = record(rig, on);
    semaphore.import_marker(value, borrow(rig, event.0, event)?)
}

#[track_caller]
fn assert_held_up(queue: &Queue) {
    let error = queue.synchronize(Deadline::after(Duration::from_millis(20))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
}

on_both! {
    fn a_hold_that_ends_in_an_error_fails_only_the_markers_behind_it(rig) {
        rig.may_leak(&["host_bytes"]);
        let queue = rig.pool(0).build().unwrap().queue().unwrap();
        let stream = queue.stream();
        let mark = || stream.marker().and_then(|it| stream.record(&*it).map(|()| it)).unwrap();
        let (ahead, first) = (mark(), stream.hold().unwrap());
        let (between, second) = (mark(), stream.hold().unwrap());
        let fail = |cause| Err(fencepool::Error::new(ErrorKind::Failed, cause));
        second(fail("second"));
        assert!(!between.query().unwrap());
        first(fail("first"));
        assert_eq!(between.query().unwrap_err().to_string(), "first");
        eventually("the earlier marker completes", || ahead.query().unwrap());
    }

    fn an_exported_event_orders_a_stream_after_the_signal(rig) {
        let (_context, pool) = (rig.make_current(0), rig.pool(0).build().unwrap());
        let (a, b, semaphore) = (pool.queue().unwrap(), pool.queue().unwrap(), Semaphore::new(0).unwrap());
        let (buffer, stall) = (a.alloc(4).unwrap(), rig.stall(a.stream()));
        write(&a, buffer.address(), 7);
        a.signal(&semaphore.at(1)).unwrap();
        wait(rig, &b, semaphore.at(1).gpu_event().unwrap().unwrap().handle());
        let witness = rig.read(&b, buffer.address());
        assert_held_up(&b);
        drop(stall);
        finish(&b);
        assert_eq!(witness.saw(), 7);
        assert!(semaphore.at(1).gpu_event().unwrap().is_none());
    }

    fn an_exported_event_is_not_recycled_or_lost_to_a_capture(rig) {
        let (_context, pool) = (rig.make_current(0), rig.pool(0).build().unwrap());
        let (a, b, semaphore) = (pool.queue().unwrap(), pool.queue().unwrap(), Semaphore::new(0).unwrap());
        let stall = rig.stall(a.stream());
        a.signal(&semaphore.at(1)).unwrap();
        let event = semaphore.at(1).gpu_event().unwrap().unwrap();
        (0..2).for_each(|_| drop(a.capture(|_| ()).unwrap()));
        wait(rig, &b, event.handle());
        assert_held_up(&b);
        drop(stall);
        finish(&a);
        // If the queue had the event back, one of these would record it behind the stall.
        let _stall = rig.stall(a.stream());
        let _later: Vec<_> = (0..100).map(|_| a.record().unwrap()).collect();
        wait(rig, &b, event.handle());
        finish(&b);
    }

    fn only_a_signal_that_a_gpu_queue_has_submitted_is_exported(rig) {
        let (host, semaphore) = (Device::host().queue().unwrap(), Semaphore::new(0).unwrap());
        assert_eq!(semaphore.at(1).gpu_event().unwrap_err().kind(), ErrorKind::Invalid);
        let lift = host.stream().hold().unwrap();
        host.signal(&semaphore.at(1)).unwrap();
        assert_eq!(semaphore.at(1).gpu_event().unwrap_err().kind(), ErrorKind::Unsupported);
        lift(Ok(()));
        assert_eq!(rig.taken("events"), 0);
    }

    fn an_imported_event_signals_when_it_completes_and_then_goes_back(rig) {
        rig.may_leak(&["host_bytes"]);
        let (_context, pool) = (rig.make_current(0), rig.pool(0).build().unwrap());
        let (a, b, semaphore) = (pool.queue().unwrap(), pool.queue().unwrap(), Semaphore::new(0).unwrap());
        let (stall, event, owner) = (rig.stall(a.stream()), record(rig, &a), Arc::new(()));
        semaphore.import_marker(1, borrow(rig, event.0, (event, owner.clone())).unwrap()).unwrap();
        b.wait_for(&semaphore.at(1)).unwrap();
        assert_held_up(&b);
        assert_eq!((semaphore.query().unwrap(), Arc::strong_count(&owner)), (0, 2));
        drop(stall);
        semaphore.at(1).wait(Deadline::after(PATIENCE)).unwrap();
        finish(&b);
        eventually("the event went back", || Arc::strong_count(&owner) == 1);
    }

    fn a_pending_import_does_not_hide_a_later_one_that_completes(rig) {
        let (_context, backend) = (rig.make_current(0), rig.backend(0));
        let pool = rig.pool(0).build().unwrap();
        let queues = [pool.queue().unwrap(), pool.queue().unwrap()];
        let [_slow, quick] = [0, 1].map(|at| rig.stall(queues[at].stream()));
        let (tell, told) = std::sync::mpsc::channel();
        for (at, queue) in queues.iter().enumerate() {
            let (event, tell, backend) = (record(rig, queue), tell.clone(), &*backend as &dyn std::any::Any);
            // SAFETY: the double reports an event that has gone.
            let marker = unsafe {
                match backend.downcast_ref::<Cuda>() {
                    Some(cuda) => cuda.borrow_event(event.0, (event, queue.record().unwrap())),
                    None => (backend.downcast_ref::<Hip>().unwrap())
                        .borrow_event(event.0, (event, queue.record().unwrap())),
                }
            };
            marker.unwrap().notify(Box::new(move |_| _ = tell.send(at)));
        }
        drop(quick);
        assert_eq!(told.recv_timeout(PATIENCE), Ok(1));
    }

    fn a_bad_import_changes_nothing_and_a_fault_fails_the_semaphore(rig) {
        let (_context, pool) = (rig.make_current(0), rig.pool(0).build().unwrap());
        let (queue, semaphore) = (pool.queue().unwrap(), Semaphore::new(1).unwrap());
        assert_eq!(borrow(rig, std::ptr::null_mut(), ()).unwrap_err().kind(), ErrorKind::Invalid);
        assert_eq!(import(rig, &semaphore, 1, &queue).unwrap_err().kind(), ErrorKind::Invalid);
        rig.fail("EventQuery", 0, UNKNOWN);
        assert!(import(rig, &semaphore, 2, &queue).unwrap_err().to_string().contains("EventQuery"));
        assert_eq!((semaphore.query().unwrap(), rig.taken("events")), (1, 0));

        let (_stall, event) = (rig.stall(queue.stream()), record(rig, &queue));
        semaphore.import_marker(2, borrow(rig, event.0, queue.record().unwrap()).unwrap()).unwrap();
        std::mem::forget(event);
        rig.fault();
        let error = semaphore.at(2).wait(Deadline::after(PATIENCE)).unwrap_err();
        assert!(error.to_string().contains("(700)"), "{error}");
    }
}
