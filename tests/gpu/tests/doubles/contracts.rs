//! The doubles notice each breach of a driver's contract. Every other test rests on that.
// Breaking the driver's contracts is the point, and the double survives it.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cudarc::driver::{CudaContext, result, sys};
use fencepool::Properties;

use crate::rig::{MIB, Rig, Vendor, eventually, gpu, on_both};

#[track_caller]
fn reports(rig: &Rig, contract: &str, calls: impl FnOnce()) {
    let breach = rig.breach(calls);
    assert!(breach.contains(contract), "the double reported {breach:?}");
}

on_both! {
    fn giving_back_memory_that_is_in_use_is_a_breach(rig) {
        let backend = rig.backend_with(0, true);
        let (memory, stream) = (backend.memory(Properties::DEVICE).unwrap(), backend.stream().unwrap());
        let (slab, range) = (memory.allocate(MIB).unwrap(), memory.reserve(2 * MIB).unwrap());
        let touch = |at: Option<u64>| unsafe { gpu(&*stream).fill(at.unwrap(), 1, 1) };
        reports(rig, "not there", || drop(touch(range.address())));
        unsafe { memory.commit(&range, 0).unwrap() };
        let stall = rig.stall(&*stream);
        touch(slab.address()).unwrap();
        touch(range.address()).unwrap();
        reports(rig, "not finished", || drop(unsafe { memory.release(slab) }));
        reports(rig, "not finished", || drop(unsafe { memory.decommit(&range, 0) }));
        reports(rig, "still mapped", || drop(unsafe { memory.unreserve(range) }));
        reports(rig, "already mapped", || drop(unsafe { memory.commit(&range, 0) }));
        drop(stall);
        let marker = stream.marker().unwrap();
        stream.record(&*marker).unwrap();
        eventually("the stream finished", || marker.query().unwrap());
        unsafe {
            memory.release(slab).unwrap();
            memory.decommit(&range, 0).unwrap();
            memory.unreserve(range).unwrap();
        }
    }

    fn calling_the_driver_from_a_host_function_is_a_breach(rig) {
        let stream = rig.backend(0).stream().unwrap();
        reports(rig, "from a host function", || {
            let ((tell, told), same) = (std::sync::mpsc::channel(), stream.clone());
            let call = move || drop(tell.send((same.marker().is_err(), same)));
            unsafe { gpu(&*stream).call_host(call).unwrap() };
            assert!(told.recv().unwrap().0);
        });
    }
}

#[test]
fn cuda_reports_wrong_contexts_and_broken_captures() {
    let rig = Rig::new(Vendor::Cuda);
    let (other, context) = (CudaContext::new(1).unwrap(), CudaContext::new(0).unwrap());
    let stream = context.new_stream().unwrap();
    let event = stream.record_event(None).unwrap();
    reports(&rig, "no bytes", || assert!(unsafe { result::malloc_sync(0) }.is_err()));
    other.bind_to_thread().unwrap();
    reports(&rig, "not current", || unsafe {
        let _ = sys::cuEventRecord(event.cu_event(), stream.cu_stream());
    });
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    reports(&rig, "crosses a capture", || assert!(stream.wait(&event).is_err()));
    reports(&rig, "outside relaxed mode", || {
        std::thread::scope(|threads| drop(threads.spawn(|| event.is_complete())));
    });
    assert!(unsafe { result::stream::end_capture(stream.cu_stream()) }.is_err());
}

#[test]
fn hip_reports_events_that_are_pending_or_have_lost_their_stream() {
    type Raw = *mut c_void;
    let rig = Rig::new(Vendor::Hip);
    let make = |name| {
        let mut made = null_mut();
        assert_eq!(rig.function::<extern "C" fn(*mut Raw, u32) -> i32>(name)(&raw mut made, 1), 0);
        made
    };
    let on = |name, handle| rig.function::<extern "C" fn(Raw) -> i32>(name)(handle);
    let record = rig.function::<extern "C" fn(Raw, Raw) -> i32>("hipEventRecord");
    let (raw, event) = (make("hipStreamCreateWithFlags"), make("hipEventCreateWithFlags"));
    let hip = fencepool::backend::hip::Hip::new(0).unwrap();
    let stall = rig.stall(&*unsafe { hip.borrow_stream(raw) }.unwrap());
    assert_eq!(record(event, raw), 0);
    reports(&rig, "still pending", || assert_ne!(record(event, raw), 0));
    drop(stall);
    assert_eq!(on("hipStreamDestroy", raw), 0);
    reports(&rig, "has been destroyed", || assert_ne!(on("hipEventQuery", event), 0));
    assert_eq!(on("hipEventDestroy", event), 0);
}
