//! The pool beside the program's own use of the driver: held streams, and errors yet to be read.

use std::ffi::c_void;
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::CUresult::CUDA_ERROR_INVALID_VALUE;
use cudarc::driver::{CudaContext, DriverError};
use fencepool::backend::cuda::Cuda;
use fencepool::backend::hip::Hip;
use fencepool::gpu::CudaQueue;
use fencepool::{Deadline, Device, ErrorKind, Member, Pool, Properties, Request, Semaphore};

use crate::rig::{MIB, PATIENCE, Rig, Vendor, eventually, finish, on_both, write};

/// Makes a queue, grows, polls, waits, trims and ends.
fn use_a_pool(device: &Device) {
    let pool = Pool::builder(device).member(Member::heap().sizes(..=MIB)).member(Member::direct());
    let pool = pool.timeout(PATIENCE).build().unwrap();
    let (a, b) = (pool.queue().unwrap(), pool.queue().unwrap());
    for size in [MIB, 4 * MIB, 6 * MIB] {
        let buffer = a.alloc(size).unwrap();
        b.use_buffer(&buffer).unwrap();
        write(&b, buffer.address(), 1);
        b.record().unwrap().is_complete().unwrap();
    }
    finish(&a);
    finish(&b);
    pool.trim(0).unwrap();
}

on_both! {
    fn the_driver_never_holds_more_than_the_budget_while_a_stream_is_held(rig) {
        rig.may_leak(&["host_bytes"]);
        let set = [Member::heap().sizes(..=48 * MIB), Member::direct()];
        for (pages, members) in [(true, &set[..0]), (false, &set[..0]), (true, &set), (false, &set)] {
            let pool = members.iter().fold(rig.pool_with(0, pages), |pool, it| pool.member(it.clone()));
            let pool = pool.budget(64 * MIB).build().unwrap();
            let (held, busy, signal) = (pool.queue().unwrap(), pool.queue().unwrap(), Semaphore::new(0).unwrap());
            held.wait_for(&signal.at(1)).unwrap();
            // Each is too large for the slabs before it, and then the sizes come round again.
            for size in [34, 40, 50, 50, 44, 64, 34] {
                let deadline = Deadline::after(Duration::from_millis(10));
                if let Err(error) = busy.alloc(Request::new(size * MIB).deadline(deadline)) {
                    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
                }
                finish(&busy);
                pool.trim(0).unwrap();
                assert!(rig.taken("device_bytes") <= 64 * MIB, "{pages}, {size}");
            }
            signal.signal(1).unwrap();
            drop(busy.alloc(64 * MIB).unwrap());
            assert_eq!(rig.taken("device_bytes"), 64 * MIB);
            pool.close(Deadline::after(PATIENCE)).unwrap();
            eventually("it all went back", || rig.taken("device_bytes") == 0);
        }
    }

    fn memory_that_was_given_back_during_a_hold_serves_again_during_it(rig) {
        rig.may_leak(&["host_bytes"]);
        for pages in [false, true] {
            let backend = rig.backend_with(0, pages);
            let (memory, stream) = (backend.memory(Properties::DEVICE).unwrap(), backend.stream().unwrap());
            let range = pages.then(|| memory.reserve(4 * MIB).unwrap());
            let hold = stream.hold().unwrap();
            for _ in 0..3 {
                // SAFETY: nothing touches any of it.
                unsafe {
                    if let Some(range) = &range {
                        memory.commit(range, 0).unwrap();
                        memory.decommit(range, 0).unwrap();
                    }
                    assert!(memory.admits(4 * MIB, 6 * MIB));
                    memory.release(memory.allocate(4 * MIB).unwrap()).unwrap();
                }
                assert!(rig.taken("device_bytes") <= 6 * MIB);
            }
            assert!(!memory.admits(6 * MIB, 6 * MIB) && memory.admits(6 * MIB, u64::MAX));
            // SAFETY: nothing is committed.
            range.into_iter().for_each(|range| unsafe { memory.unreserve(range).unwrap() });
            hold(Ok(()));
            assert!(memory.admits(6 * MIB, 6 * MIB));
            assert_eq!(rig.taken("device_bytes"), 0);
        }
    }

    /// A call that waited for the device would wait for the held stream, and so for this thread.
    fn no_call_of_the_pool_waits_for_a_held_stream(rig) {
        rig.may_leak(&["host_bytes"]);
        // Which streams share a hardware queue is the driver's choice.
        rig.set("hardware_queues", 0);
        let (held, signal) = (rig.device(0, true).queue().unwrap(), Semaphore::new(0).unwrap());
        held.wait_for(&signal.at(1)).unwrap();
        thread::scope(|threads| {
            let name = rig.pick("CtxSynchronize", "DeviceSynchronize");
            let before = rig.calls(name);
            let theirs = threads.spawn(move || {
                let _context = rig.make_current(0);
                rig.function::<extern "C" fn() -> i32>(&format!("{}{name}", rig.pick("cu", "hip")))()
            });
            eventually("the other thread waits", || rig.calls(name) > before);
            [true, false].into_iter().for_each(|pages| use_a_pool(&rig.device(0, pages)));
            if rig.vendor == Vendor::Cuda {
                let typed = CudaQueue::new(rig.device(0, true).pool().unwrap()).unwrap();
                typed.alloc_zeros::<u8>(1).unwrap();
            }
            assert!(!theirs.is_finished());
            signal.signal(1).unwrap();
            assert_eq!(theirs.join().unwrap(), 0);
        });
    }

    fn a_held_stream_holds_up_those_that_share_its_hardware_queue(rig) {
        rig.may_leak(&["host_bytes"]);
        let (device, signal) = (rig.device(0, true), Semaphore::new(0).unwrap());
        let queues: Vec<_> = (0..16).map(|_| device.queue().unwrap()).collect();
        let buffer = queues[0].alloc(256).unwrap();
        queues[0].wait_for(&signal.at(1)).unwrap();
        queues[1..].iter().for_each(|queue| write(queue, buffer.address(), 1));
        let events: Vec<_> = queues[1..].iter().map(|queue| queue.record().unwrap()).collect();
        let running = || events.iter().filter(|event| !event.is_complete().unwrap()).count();
        eventually("the others ran", || running() <= 2);
        thread::sleep(Duration::from_millis(20));
        assert!(running() > 0);
        signal.signal(1).unwrap();
        queues.iter().for_each(finish);
    }
}

#[test]
fn cudarcs_first_stream_is_refused_while_it_could_wait_for_a_held_one() {
    let rig = Rig::new(Vendor::Cuda);
    rig.may_leak(&["host_bytes"]);
    let device = Device::new(Cuda::from_context(CudaContext::new(0).unwrap()).unwrap());
    let (held, signal) = (device.queue().unwrap(), Semaphore::new(0).unwrap());
    held.wait_for(&signal.at(1)).unwrap();
    let error = CudaQueue::new(device.pool().unwrap()).unwrap_err();
    assert!(error.to_string().contains("make a stream before"), "{error}");
    signal.signal(1).unwrap();
    CudaQueue::new(device.pool().unwrap()).unwrap();
}

#[test]
fn an_error_in_cudarcs_context_stays_the_users_to_read() {
    let _rig = Rig::new(Vendor::Cuda);
    let (context, theirs) =
        (CudaContext::new(0).unwrap(), Err(DriverError(CUDA_ERROR_INVALID_VALUE)));
    context.record_err(theirs);
    let device = Device::new(Cuda::from_context(context.clone()).unwrap());
    use_a_pool(&device);
    let typed = CudaQueue::new(device.pool().unwrap()).unwrap();
    drop((typed.alloc_zeros::<u8>(1).unwrap(), typed.clone_htod(&[1u8]).unwrap()));
    drop((typed, device));
    assert_eq!(context.check_err(), theirs);
}

#[test]
fn an_error_of_hip_stays_the_users_to_read() {
    const INVALID_DEVICE: i32 = 101;
    let rig = Rig::new(Vendor::Hip);
    Hip::new(0).unwrap();
    assert_eq!(rig.function::<extern "C" fn(i32) -> i32>("hipSetDevice")(9), INVALID_DEVICE);
    [true, false].into_iter().for_each(|pages| use_a_pool(&rig.device(0, pages)));
    let queue = rig.device(0, false).queue().unwrap();
    let stall = rig.stall(queue.stream());
    assert!(!queue.record().unwrap().is_complete().unwrap());
    assert!(rig.backend(0).memory(Properties::DEVICE).unwrap().allocate(1 << 50).is_err());
    drop((stall, queue));
    assert_eq!(rig.function::<extern "C" fn() -> i32>("hipGetLastError")(), INVALID_DEVICE);
}

#[test]
fn on_hip_only_growth_by_pages_waits_for_the_null_stream() {
    let rig = Rig::new(Vendor::Hip);
    // SAFETY: the null stream is never destroyed.
    let null =
        unsafe { Hip::new(0).unwrap().borrow_stream(std::ptr::null_mut::<c_void>()) }.unwrap();
    let [slabs, pages] = [false, true].map(|pages| rig.device(0, pages).queue().unwrap());
    let stall = rig.stall(&*null);
    let _buffer = slabs.alloc(MIB).unwrap();
    thread::scope(|threads| {
        let grows = threads.spawn(|| drop(pages.alloc(MIB).unwrap()));
        thread::sleep(Duration::from_millis(20));
        assert!(!grows.is_finished());
        drop(stall);
    });
}

#[test]
fn a_result_that_is_newer_than_the_backend_is_reported_by_its_number() {
    let rig = Rig::new(Vendor::Cuda);
    let backend = rig.backend(0);
    for (code, sticks) in [(54321, false), (226, true)] {
        rig.fail("StreamCreate", 0, code);
        assert!(backend.stream().unwrap_err().to_string().contains(&format!("({code})")));
        assert_eq!(backend.stream().is_err(), sticks);
    }
}
