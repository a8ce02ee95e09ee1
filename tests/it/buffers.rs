//! Views, reservations as buffers, external memory, and what a buffer says about itself.

use std::ptr::NonNull;
use std::sync::mpsc::{self, Receiver};

use fencepool::backend::Slab;
use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{Access, Buffer, Device, DeviceWait, ErrorKind, Outcome, Properties, Queue};
use fencepool::{Request, Resolved, Result, Usage};

use crate::allocations;
use crate::simulated::*;

#[test]
fn a_buffer_knows_its_placement_properties_and_size() -> Result<()> {
    let device = Device::new(Sim::new());
    let [home, user] = queues(device.pool()?);
    let buffer = home.alloc(Request::new(1000).properties(Properties::SHARED))?;
    user.use_buffer(&buffer)?;
    let view = buffer.view(10, 20)?;
    assert!(view.is_on(&device) && !view.is_on(&Device::new(Sim::new())));
    assert_eq!(view.queues(), [home.now().timeline(), user.now().timeline()]);
    assert_eq!(view.properties(), Properties::SHARED.with_usage(Usage::all()));
    assert_eq!((view.offset(), view.len(), view.allocation_size()), (10, 20, 1024));
    let Resolved::Memory { slab, offset } = view.resolve() else { panic!("it has memory") };
    assert_eq!([slab.address().unwrap() + offset, view.address()], [buffer.address() + 10; 2]);
    assert!(matches!(home.alloc(0)?.resolve(), Resolved::Empty));
    Ok(())
}

#[test]
fn a_range_outside_its_buffer_is_refused() -> Result<()> {
    let view = Device::host().queue()?.alloc(KIB)?.view(24, 100)?;
    for (offset, len) in [(0, 101), (100, 1), (101, 0), (u64::MAX, 2), (1, u64::MAX)] {
        assert_error(view.view(offset, len), ErrorKind::Invalid, "outside a buffer of 100");
    }
    assert!(view.view(100, 0)?.is_empty());
    Ok(())
}

#[test]
fn a_view_keeps_its_parent_alive_and_its_use_is_the_parents() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let [home, user] = queues(&pool);
    let view = home.alloc(PAGE)?.view(8, 64)?.view(8, 8)?;
    assert_eq!(pool.stats().reserved_bytes, PAGE);
    user.use_buffer(&view)?;
    let _kernel = Kernel::on(&user);
    drop(view);
    assert_eq!(pool.stats().reserved_bytes, 0);
    let _again = home.alloc(at_once(PAGE))?;
    assert!(is_behind_a_kernel(&sim, &home));
    Ok(())
}

#[test]
fn a_closure_gets_disjoint_views_and_no_overlapping_ones() -> Result<()> {
    let queue = Device::host().queue()?;
    let buffer = queue.alloc(4)?;
    let (low, high) = (buffer.view(0, 2)?, buffer.view(2, 2)?);
    queue.submit([&low, &high], |[low, high]| _ = (low.fill(1), high.fill(2)))?;
    assert_eq!(buffer.read_bytes(patience(), <[u8]>::to_vec)?, [1, 1, 2, 2]);
    assert_error(queue.submit([&buffer, &high], |_| {}), ErrorKind::Invalid, "overlap");
    assert_error(queue.submit_reading([&low], [&buffer], |_, _| {}), ErrorKind::Invalid, "overlap");
    queue.submit_reading([&low, &buffer], [], |_, _| {})?;
    let nested = low.with_bytes(patience(), |_| high.with_bytes(patience(), |_| ()))?;
    assert_error(nested, ErrorKind::Invalid, "the host is reading or writing");
    Ok(())
}

#[test]
fn a_restricted_buffer_can_be_read_and_not_written_through_any_handle() -> Result<()> {
    let queue = Device::host().queue()?;
    let (buffer, copy) = (queue.alloc(1)?, queue.alloc(1)?);
    queue.submit([&buffer], |[bytes]| bytes[0] = 5)?;
    buffer.view(0, 1)?.restrict(Access::READ);
    buffer.restrict(Access::all());
    assert_eq!(buffer.access(), Access::READ);
    assert_error(buffer.with_bytes(patience(), |_| ()), ErrorKind::Invalid, "allows");
    assert_error(queue.submit([&buffer], |_| {}), ErrorKind::Invalid, "allows");
    queue.submit_reading([&buffer], [&copy], |[from], [to]| to[0] = from[0])?;
    assert_eq!(copy.read_bytes(patience(), |bytes| bytes[0])?, 5);
    Ok(())
}

#[test]
fn adopting_a_reservation_adds_its_wait_and_hands_over_its_release() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let [earlier, queue] = queues(&pool);
    let _kernel = Kernel::on(&earlier);
    drop(earlier.alloc(PAGE)?);
    let request = Request::new(PAGE).device_wait(DeviceWait::AfterGrowth);
    let Outcome::NeedsWait(reservation) = pool.acquire(request, ANYONE)? else { panic!() };
    let (address, buffer) = (reservation.address(), queue.adopt(reservation)?);
    assert!(buffer.address() == address && is_behind_a_kernel(&sim, &queue));
    assert_eq!(pool.stats().reservations, 1);
    drop(buffer);
    assert_eq!(pool.stats().reservations, 0);
    Ok(())
}

#[test]
fn a_borrowed_view_leaves_the_reservation_with_its_owner_and_covers_its_uses() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let [queue, user] = queues(&pool);
    let mut reservation = pool.allocate(KIB, ANYONE)?;
    let seen = queue.borrow(&mut reservation, |buffer| {
        user.record_use(buffer);
        buffer.address()
    })?;
    assert_eq!((seen, reservation.size()), (reservation.address(), KIB));
    assert_eq!(*reservation.frontier(), [queue.now(), user.now()].into_iter().collect());

    let mut escaped = None;
    let borrowed = queue.borrow(&mut reservation, |buffer| escaped = Some(buffer.clone()));
    assert_error(borrowed, ErrorKind::Invalid, "outlived");
    drop(reservation);
    assert_eq!(pool.stats().reservations, 1);
    drop(escaped);
    assert_eq!(pool.stats().reservations, 0);
    Ok(())
}

/// Memory that nothing can touch, and `release`.
fn wrap(queue: &Queue, release: impl FnOnce(Result<()>) + Send + 'static) -> Result<Buffer> {
    // SAFETY: the slab has no host pointer, and no device has memory.
    unsafe { queue.wrap(Slab::new(7, KIB).with_address(0x1000), Properties::DEVICE, release) }
}

fn wrap_reporting(queue: &Queue) -> Result<(Buffer, Receiver<Result<()>>)> {
    let (report, released) = mpsc::channel();
    Ok((wrap(queue, move |outcome| _ = report.send(outcome))?, released))
}

#[test]
fn an_external_is_released_once_after_its_last_handle_and_its_last_use() -> Result<()> {
    let sim = Sim::new();
    sim.set_pace(Pace::WhenAwaited);
    let pool = pool(&sim, PAGE);
    let [home, user] = queues(&pool);
    let (buffer, released) = wrap_reporting(&home)?;
    assert_eq!((buffer.address(), buffer.len(), pool.stats().reserved_bytes), (0x1000, KIB, 0));
    let view = buffer.view(1, 1)?;
    drop(buffer);
    // A later one that is done shows that the thread has looked at this one.
    let overtake = || wrap_reporting(&home).map(|(buffer, done)| (drop(buffer), done.recv()).1);
    overtake()?.unwrap()?;
    assert!(released.try_recv().is_err(), "a view is left");

    user.use_buffer(&view)?;
    let kernel = Kernel::on(&user);
    assert_eq!(allocations::during(|| drop(view)), 0);
    overtake()?.unwrap()?;
    assert!(released.try_recv().is_err(), "a use is under way");
    drop((home, user, pool, kernel));
    assert_eq!(released.iter().map(Result::unwrap).count(), 1);
    assert!(!sim.take_log().iter().any(|call| matches!(call, Call::Release { .. })));
    Ok(())
}

#[test]
fn an_external_whose_work_failed_is_told_so() -> Result<()> {
    let sim = Sim::new();
    let queue = pool(&sim, PAGE).queue()?;
    let (buffer, released) = wrap_reporting(&queue)?;
    sim.fail(queue.stream(), unplugged());
    drop(buffer);
    assert_error(released.recv().unwrap(), ErrorKind::Failed, "unplugged");
    Ok(())
}

#[test]
fn a_callback_that_panics_or_calls_the_library_loses_no_other() -> Result<()> {
    let device = Device::host();
    let (queue, (report, reported)) = (device.queue()?, mpsc::channel());
    let broken = wrap(&queue, |_| panic!("a broken callback"))?;
    let busy = wrap(&queue, move |_| {
        let queue = device.queue().unwrap();
        queue.alloc(KIB).and_then(|buffer| buffer.with_bytes(patience(), |_| ())).unwrap();
        report.send(wrap_reporting(&queue).unwrap().1).unwrap();
    })?;
    let (plain, released) = wrap_reporting(&queue)?;
    drop((broken, busy, plain));
    released.recv().unwrap()?;
    reported.recv().unwrap().recv().unwrap()
}

#[test]
fn work_writes_the_callers_own_memory_before_it_is_handed_back() -> Result<()> {
    let (queue, (report, released)) = (Device::host().queue()?, mpsc::channel());
    let mut own = vec![0u8; 64];
    let slab = Slab::new(0, 64).with_host_pointer(NonNull::new(own.as_mut_ptr()).unwrap());
    // SAFETY: the callback owns the bytes, and nothing else touches them until it runs.
    let buffer = unsafe { queue.wrap(slab, Properties::HOST, move |_| _ = report.send(own)) }?;
    queue.submit([&buffer.view(60, 4)?], |[bytes]| bytes.fill(1))?;
    drop(buffer);
    assert_eq!(released.recv().unwrap()[59..], [0, 1, 1, 1, 1]);

    let wrapping = Slab::new(0, KIB).with_address(u64::MAX);
    // SAFETY: it is refused.
    let refused = unsafe { queue.wrap(wrapping, Properties::DEVICE, |_| unreachable!()) };
    assert_error(refused, ErrorKind::Invalid, "address space");
    Ok(())
}

#[test]
fn a_view_of_an_external_knows_the_size_of_its_allocation() -> Result<()> {
    let buffer = wrap(&Device::new(Sim::new()).queue()?, drop)?;
    assert_eq!(buffer.view(1, 1)?.allocation_size(), buffer.len());
    Ok(())
}

#[cfg(unix)]
#[test]
fn the_host_takes_back_the_idle_pages_beside_a_buffer() -> Result<()> {
    let queue = Device::host().queue()?;
    drop(queue.alloc(8 * MIB)?);
    let _kept = queue.alloc(2 * MIB)?;
    queue.synchronize(patience())?;
    queue.pool().trim(0)?;
    assert_eq!(queue.pool().stats().committed_bytes, 2 * MIB);
    Ok(())
}
