//! Sleep and wake. The doubles abort if work touches a page that is not there, or one goes too early.

use cudarc::driver::{DevicePtrMut, DeviceRepr};
use fencepool::gpu::CudaQueue;
use fencepool::{Buffer, Contents, Deadline, ErrorKind, Queue};

use crate::rig::{MIB, OUT_OF_MEMORY, PATIENCE, Rig, UNKNOWN, Vendor, finish, on_both, write};

/// The first words of its two pages.
fn words(rig: &Rig, queue: &Queue, buffer: &Buffer) -> [u32; 2] {
    let seen = [0, 2 * MIB].map(|at| rig.read(queue, buffer.address() + at));
    finish(queue);
    seen.map(|it| it.saw())
}

/// A buffer whose `words` are 7 and 8.
fn written(rig: &Rig) -> (Queue, Buffer) {
    rig.set("stale_pages", 1);
    let queue = rig.pool_with(0, true).build().unwrap().queue().unwrap();
    let buffer = queue.alloc(4 * MIB).unwrap();
    write(&queue, buffer.address(), 7);
    write(&queue, buffer.address() + 2 * MIB, 8);
    (queue, buffer)
}

fn patience() -> Deadline {
    Deadline::after(PATIENCE)
}

on_both! {
    fn the_driver_gets_the_pages_and_the_buffer_its_bytes_or_zeros(rig) {
        let (queue, buffer) = written(rig);
        for (contents, expected) in [(Contents::Keep, [7, 8]), (Contents::Discard, [0, 0])] {
            let stall = rig.stall(queue.stream());
            let early = queue.pool().sleep(contents, Deadline::NOW);
            assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
            drop(stall);
            queue.pool().sleep(contents, patience()).unwrap();
            assert_eq!(rig.taken("device_bytes"), 0);
            queue.pool().wake(patience()).unwrap();
            assert_eq!(words(rig, &queue, &buffer), expected);
        }
    }

    fn no_call_that_fails_loses_the_contents(rig) {
        rig.may_leak(&["device_bytes"]);
        let create = rig.pick("StreamCreate", "StreamCreateWithFlags");
        let twice = [create, "MemcpyAsync", "MemUnmap", "MemRelease", "MemCreate", "MemMap"];
        let calls = twice.into_iter().flat_map(|call| [(call, 0), (call, 1)]).chain([("MemSetAccess", 0)]);
        for (call, skip) in calls {
            let (queue, buffer) = written(rig);
            rig.fail(call, skip, if call == "MemCreate" { OUT_OF_MEMORY } else { UNKNOWN });
            let slept = queue.pool().sleep(Contents::Keep, patience());
            assert!(slept.and(queue.pool().wake(Deadline::NOW)).is_err(), "{call} {skip}");
            queue.pool().wake(patience()).unwrap();
            assert_eq!(words(rig, &queue, &buffer), [7, 8], "{call} {skip}");
        }
    }

    fn no_page_goes_under_a_transfer_whose_end_is_not_known(rig) {
        let (queue, _buffer) = written(rig);
        rig.may_leak(&["device_bytes", "reservations"]);
        queue.pool().sleep(Contents::Keep, patience()).unwrap();
        rig.fail("StreamSynchronize", 0, UNKNOWN);
        for _ in 0..2 {
            assert!(queue.pool().wake(patience()).unwrap_err().to_string().contains("Synchronize"));
            assert!(queue.pool().is_asleep() && rig.taken("device_bytes") == 4 * MIB);
        }
    }

    fn a_graph_is_refused_while_any_pool_that_it_has_memory_of_sleeps(rig) {
        let (queue, buffer) = written(rig);
        let (stranger, scratch) = (rig.pool_with(0, true).build().unwrap(), rig.pool_with(0, true).build().unwrap());
        let launcher = stranger.queue().unwrap();
        launcher.wait(&queue.record().unwrap()).unwrap();
        let (graph, ()) = launcher.capture(|capture| {
            capture.keep(&buffer).unwrap();
            write(&launcher, buffer.address(), 9);
            write(&launcher, launcher.enqueue().pool(&scratch).alloc(MIB).unwrap().address(), 1);
        }).unwrap();
        for pool in [queue.pool(), &scratch] {
            graph.launch(&launcher).unwrap();
            pool.sleep(Contents::Discard, patience()).unwrap();
            assert!(graph.launch(&launcher).unwrap_err().to_string().contains("asleep"));
            pool.wake(patience()).unwrap();
        }
        graph.launch(&launcher).unwrap();
        assert_eq!(words(rig, &launcher, &buffer), [9, 0]);
    }
}

#[test]
fn cudarc_cannot_touch_a_typed_buffer_that_sleeps() -> Result<(), Box<dyn std::error::Error>> {
    let rig = Rig::new(Vendor::Cuda);
    let pool = rig.pool(0).build()?;
    let queue = CudaQueue::new(&pool)?;
    let (mut x, lent) = (queue.clone_htod(&[1u32, 2])?, queue.stream().context().new_stream()?);
    lent.memcpy_htod(&[3, 4], &mut x)?;
    x.end_uses()?;
    pool.sleep(Contents::Keep, patience())?;
    assert_eq!(x.on(&queue).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(queue.alloc_zeros::<u32>(1).unwrap_err().kind(), ErrorKind::Invalid);
    for stream in [queue.stream(), &lent] {
        assert!(stream.clone_dtoh(&x).is_err() && stream.memset_zeros(&mut x).is_err());
        stream.context().check_err()?;
    }
    pool.wake(patience())?;
    assert_eq!(queue.stream().clone_dtoh(&x)?, [3, 4]);
    Ok(())
}

#[test]
fn a_capture_does_not_zero_private_memory_that_sleeps() -> Result<(), Box<dyn std::error::Error>> {
    let rig = Rig::new(Vendor::Cuda);
    let pool = rig.pool(0).build()?;
    let queue = CudaQueue::new(&pool)?;
    let (_graph, refused) = queue.capture(|| {
        drop(queue.alloc_zeros::<u32>(64)?);
        pool.sleep(Contents::Discard, patience())?;
        queue.alloc_zeros::<u32>(64)
    })?;
    assert!(refused.unwrap_err().to_string().contains("`Pool::wake`"));
    Ok(())
}

#[test]
fn a_pool_stays_awake_while_cudarc_may_have_an_address() -> Result<(), Box<dyn std::error::Error>> {
    let rig = Rig::new(Vendor::Cuda);
    let pool = rig.pool(0).build()?;
    let queue = CudaQueue::new(&pool)?;
    let mut x = queue.alloc_zeros::<u32>(16)?;
    let refuses = || {
        let error = pool.sleep(Contents::Keep, Deadline::NEVER).unwrap_err();
        assert!(error.to_string().contains("`end_uses`") && !pool.is_asleep(), "{error}");
    };
    let naps = || pool.sleep(Contents::Keep, patience()).and_then(|()| pool.wake(patience()));
    for stream in [queue.stream(), &queue.stream().context().new_stream()?] {
        let guard = x.device_ptr_mut(stream);
        refuses();
        drop(guard);
        x.slice_mut(..8)?.end_uses()?;
        refuses();
        x.end_uses()?;
        naps()?;
    }
    drop(x.slice(8..)?.on(&queue)?);
    refuses();
    // SAFETY: no other thread has the buffer, and the address has gone.
    unsafe { pool.sleep_unchecked(Contents::Keep, patience())? };
    assert!(x.on(&queue).is_err());
    pool.wake(patience())?;
    drop(x);
    Ok(naps()?)
}

#[test]
fn a_fill_that_races_a_sleep_is_refused_or_kept() -> Result<(), Box<dyn std::error::Error>> {
    let rig = Rig::new(Vendor::Cuda);
    let pool = rig.pool(0).build()?;
    let queue = CudaQueue::new(&pool)?;
    let (mut x, mut last) = (queue.alloc_zeros::<u32>(1)?, 0);
    std::thread::scope(|threads| {
        let writer = threads.spawn(|| {
            for value in 1..500 {
                if queue.stream().memcpy_htod(&[value], &mut x).is_ok() {
                    last = value;
                }
                x.end_uses().unwrap();
                std::thread::yield_now();
            }
        });
        while !writer.is_finished() {
            let slept = pool.sleep(Contents::Keep, patience());
            assert!(slept.err().is_none_or(|error| error.kind() == ErrorKind::Invalid));
            pool.wake(patience()).unwrap();
        }
    });
    assert_eq!(queue.stream().clone_dtoh(&x)?, [last]);
    Ok(())
}

#[test]
fn elements_that_may_not_be_zero_are_not_discarded() -> Result<(), Box<dyn std::error::Error>> {
    #[repr(transparent)]
    struct Id(std::num::NonZeroU32);
    // SAFETY: it is laid out as a `u32`.
    unsafe impl DeviceRepr for Id {}

    let rig = Rig::new(Vendor::Cuda);
    let pool = rig.pool(0).build()?;
    let (queue, other) = (CudaQueue::new(&pool)?, CudaQueue::new(&rig.pool(0).build()?)?);
    let refuses = || {
        let error = pool.sleep(Contents::Discard, patience()).unwrap_err();
        assert!(error.to_string().contains("zeros may not be valid"), "{error}");
    };
    let ids = queue.clone_htod(&[Id(7.try_into()?)])?;
    refuses();
    let copy = ids.try_clone()?;
    drop(ids);
    refuses();
    pool.sleep(Contents::Keep, patience()).and_then(|()| pool.wake(patience()))?;

    let mut output = other.clone_htod(&[Id(1.try_into()?)])?;
    let (graph, copied) = other.capture(|| other.stream().memcpy_dtod(&copy, &mut output))?;
    copied?;
    drop(copy);
    graph.launch(other.queue())?;
    refuses();
    assert_eq!(other.stream().clone_dtoh(&output)?[0].0.get(), 7);
    drop(graph);

    let (zeros, mut grown) = (queue.alloc_zeros::<u32>(4)?, queue.alloc_growable::<u32>(4)?);
    queue.resize(&mut grown, 4)?;
    let _copy = zeros.try_clone()?;
    Ok(pool.sleep(Contents::Discard, patience())?)
}
