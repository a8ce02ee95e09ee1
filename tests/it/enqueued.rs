//! Allocation and free with a wait list, a pool and an event, and by pointer.

use std::collections::HashSet;
use std::sync::mpsc;
use std::thread;

use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{Device, ErrorKind, Member, Pool, Properties, Queue, Request, Result, SlabPolicy};

use crate::simulated::*;

fn free_raw(queue: &Queue, address: u64) -> Result<()> {
    // SAFETY: each test has a device of its own, and frees nobody else's buffer.
    unsafe { queue.free_raw(address) }
}

#[test]
fn the_default_pool_has_device_shared_and_pinned_memory() -> Result<()> {
    let device = Device::new(Sim::new());
    let queue = device.queue()?;
    for kind in [Properties::DEVICE, Properties::SHARED, Properties::HOST] {
        let buffer = queue.enqueue().alloc(Request::new(KIB).properties(kind))?;
        assert_eq!(buffer.properties().visibility(), kind.visibility());
    }
    assert_eq!(device.pool()?.stats().committed_bytes, 3 * PAGE);
    Ok(())
}

#[test]
fn an_allocation_and_its_event_come_after_the_wait_list_and_from_the_given_pool() -> Result<()> {
    for transient in [false, true] {
        let sim = Sim::new();
        let device = Device::new(sim.clone());
        let (pool, earlier, queue) =
            (Pool::builder(&device).build()?, device.queue()?, device.queue()?);
        let (kernel, mut event) = (Kernel::on(&earlier), None);
        let waits = [earlier.record()?];
        let enqueue = queue.enqueue().after(&waits).pool(&pool).event(&mut event);
        let _buffer = if transient { enqueue.alloc_transient(KIB) } else { enqueue.alloc(KIB) }?;
        assert_eq!((pool.stats().reservations, queue.pool().stats().reservations), (1, 0));
        let event = event.unwrap();
        assert!(is_behind_a_kernel(&sim, &queue) && !event.is_complete()?);
        drop(kernel);
        sim.complete_all();
        assert!(event.is_complete()?);
    }
    Ok(())
}

#[test]
fn an_impossible_allocation_enqueues_no_wait_and_gives_no_event() -> Result<()> {
    let sim = Sim::new();
    let [earlier, queue] = queues(&pool(&sim, PAGE));
    let (_kernel, mut event) = (Kernel::on(&earlier), None);
    let refused = queue.enqueue().after(&[earlier.record()?]).event(&mut event).alloc(2 * PAGE);
    assert_error(refused, ErrorKind::TooLarge, "budget");
    assert!(event.is_none() && !is_behind_a_kernel(&sim, &queue));
    Ok(())
}

#[test]
fn the_wait_list_of_a_free_joins_the_death_frontier_and_holds_up_no_queue() -> Result<()> {
    for by_pointer in [false, true] {
        let sim = Sim::new();
        let [queue, reader] = queues(&pool(&sim, PAGE));
        let (buffer, _kernel) = (queue.alloc(PAGE)?, Kernel::on(&reader));
        let waits = [reader.record()?];
        match by_pointer {
            // SAFETY: the pointer is this test's.
            true => unsafe { queue.enqueue().after(&waits).free_raw(buffer.into_raw()?) },
            false => queue.enqueue().after(&waits).free(buffer),
        }?;
        assert!(!is_behind_a_kernel(&sim, &queue));
        let _again = queue.alloc(at_once(PAGE))?;
        assert!(is_behind_a_kernel(&sim, &queue));
    }
    Ok(())
}

#[test]
fn the_event_of_a_free_completes_after_its_wait_list() -> Result<()> {
    let sim = Sim::new();
    let [queue, reader] = queues(&pool(&sim, PAGE));
    let (kernel, mut event) = (Kernel::on(&reader), None);
    queue.enqueue().after(&[reader.record()?]).event(&mut event).free(queue.alloc(KIB)?)?;
    let event = event.unwrap();
    sim.complete_all();
    assert!(!event.is_complete()?);
    drop(kernel);
    sim.complete_all();
    assert!(event.is_complete()?);
    Ok(())
}

#[test]
fn a_pointer_keeps_its_buffer_and_is_freed_after_its_users_from_any_pool() -> Result<()> {
    let sim = Sim::new();
    let device = Device::new(sim.clone());
    let pool = Pool::builder(&device).budget(PAGE).build()?;
    let (home, user, stranger) = (pool.queue()?, pool.queue()?, device.queue()?);
    let pointer = home.alloc(PAGE)?.into_raw()?;
    assert_error(home.alloc(at_once(1)), ErrorKind::TimedOut, "over budget");
    user.record_use_raw(pointer)?;
    let _kernel = Kernel::on(&user);
    free_raw(&stranger, pointer)?;
    assert_eq!(home.alloc(at_once(PAGE))?.address(), pointer);
    assert!(is_behind_a_kernel(&sim, &home));
    Ok(())
}

#[test]
fn a_foreign_interior_or_already_freed_pointer_is_named_and_changes_nothing() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let queue = pool.queue()?;
    let [live, freed] = [queue.alloc(KIB)?.into_raw()?, queue.alloc(KIB)?.into_raw()?];
    free_raw(&queue, freed)?;
    let (owned, before) = (queue.alloc(4 * KIB)?, pool.stats());
    for (pointer, words) in [
        (freed, "already freed"),
        (live + 8, "not an address that `into_raw` gave"),
        (owned.address(), "not an address that `into_raw` gave"),
        (8, "foreign"),
        (u64::MAX, "foreign"),
    ] {
        assert_error(free_raw(&queue, pointer), ErrorKind::Invalid, words);
        assert_error(queue.record_use_raw(pointer), ErrorKind::Invalid, words);
    }
    let elsewhere = Device::new(Sim::new()).queue()?;
    assert_error(free_raw(&elsewhere, live), ErrorKind::Invalid, "foreign");
    assert_error(owned.view(256, 1)?.into_raw(), ErrorKind::Invalid, "start");
    free_raw(&queue, queue.alloc(0)?.into_raw()?)?;
    assert_eq!(pool.stats(), before);

    let pointer = owned.clone().into_raw()?;
    assert_error(owned.into_raw(), ErrorKind::Invalid, "already");
    [live, pointer].into_iter().try_for_each(|pointer| free_raw(&queue, pointer))?;
    assert_eq!(pool.stats().reservations, 0);
    Ok(())
}

#[test]
fn buffers_in_the_first_and_last_slab_survive_a_trim_and_are_found_by_pointer() -> Result<()> {
    let member = Member::heap().slabs(SlabPolicy::new());
    let pool = Pool::builder(&Device::host()).member(member).build()?;
    let queue = pool.queue()?;
    let [first, between @ .., last]: [_; 6] = std::array::from_fn(|_| queue.alloc(MIB).unwrap());
    let pointers = [first.clone().into_raw()?, last.clone().into_raw()?];
    let gone = between[1].clone().into_raw()?;
    queue.submit([&first, &last], |both| both.into_iter().for_each(|bytes| bytes.fill(9)))?;
    drop(between);
    free_raw(&queue, gone)?;
    assert_error(free_raw(&queue, gone), ErrorKind::Invalid, "already freed");
    queue.synchronize(patience())?;
    pool.trim(0)?;
    assert_eq!(pool.stats().slabs, 2);
    assert_error(free_raw(&queue, gone), ErrorKind::Invalid, "foreign");
    for (buffer, pointer) in [first, last].into_iter().zip(pointers) {
        assert!(buffer.read_bytes(patience(), |bytes| bytes == vec![9; MIB as usize])?);
        free_raw(&queue, pointer)?;
    }
    pool.close(patience())
}

#[test]
fn of_threads_that_free_the_same_pointers_beside_growth_and_trim_one_wins_each() -> Result<()> {
    let sim = with_slabs();
    sim.set_pace(Pace::Immediate);
    let device = Device::new(sim);
    let (queue, busy) = (device.queue()?, Pool::builder(&device).build()?.queue()?);
    let pointers = (0..3000).map(|_| queue.alloc(256)?.into_raw()).collect::<Result<Vec<_>>>()?;
    let freed = thread::scope(|threads| {
        let free_all = || pointers.iter().filter(|&&it| free_raw(&queue, it).is_ok()).collect();
        let racers: [_; 3] = std::array::from_fn(|_| threads.spawn(free_all));
        for _ in 0..200 {
            free_raw(&busy, busy.alloc(MIB).unwrap().into_raw().unwrap()).unwrap();
            busy.pool().trim(0).unwrap();
        }
        racers.map(|racer| -> Vec<&u64> { racer.join().unwrap() }).concat()
    });
    assert_eq!((freed.len(), freed.iter().collect::<HashSet<_>>().len()), (3000, 3000));
    assert_eq!(queue.pool().stats().reservations, 0);
    Ok(())
}

#[test]
fn a_foreign_pointer_goes_to_the_backend_once_its_frontier_has_completed() -> Result<()> {
    let sim = Sim::new();
    sim.set_pace(Pace::WhenAwaited);
    let [queue, reader] = queues(&pool(&sim, PAGE));
    let (kernel, pooled, (report, answers)) =
        (Kernel::on(&reader), queue.alloc(1)?, mpsc::channel());
    let waits = [reader.record()?];
    let free = |address| {
        let (enqueue, report) = (queue.enqueue().after(&waits), report.clone());
        // SAFETY: the simulated device frees nothing.
        unsafe { enqueue.free_foreign(address, Properties::DEVICE, move |it| _ = report.send(it)) }
    };
    free(0x1000)?;
    assert_error(free(0x1000), ErrorKind::Invalid, "already freed");
    assert_error(free(0), ErrorKind::Invalid, "null");
    assert_error(free(pooled.address()), ErrorKind::Invalid, "not foreign");
    let (mut log, freed) = (Vec::new(), Call::FreeForeign { address: 0x1000 });
    until(|| {
        log.extend(sim.take_log());
        log.iter().any(|call| matches!(call, Call::Notify { .. }))
    });
    assert!(!log.contains(&freed) && answers.try_recv().is_err());
    drop(kernel);
    answers.recv().unwrap()?;
    assert!(sim.take_log().contains(&freed));

    let _kernel = Kernel::on(&queue);
    free(0x2000)?;
    sim.fail(queue.stream(), unplugged());
    assert_error(answers.recv().unwrap(), ErrorKind::Failed, "unplugged");
    assert!(!sim.take_log().contains(&Call::FreeForeign { address: 0x2000 }));
    Ok(())
}
