//! Transient buffers, their handles, and queues that are parked on the budget.

use std::collections::HashSet;
use std::sync::mpsc;
use std::time::Duration;

use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{
    Device, ErrorKind, Handle, Pool, Properties, Request, Resolved, Result, Semaphore,
};

use crate::allocations;
use crate::simulated::*;

fn host_pool(budget: u64) -> Result<Pool> {
    Pool::builder(&Device::host()).budget(budget).build()
}

/// What a kernel on the host backend reads at the handle.
fn words(handle: &Handle) -> [u64; 2] {
    // SAFETY: the host's device addresses are its own, and the callers' pools keep the place.
    unsafe { std::ptr::with_exposed_provenance::<[u64; 2]>(handle.address() as usize).read() }
}

fn address(handle: &Handle) -> Option<u64> {
    handle.memory().unwrap().map(|(slab, offset)| slab.address().unwrap() + offset)
}

#[test]
fn with_room_a_transient_has_its_memory_at_once_and_nothing_is_parked() -> Result<()> {
    let sim = Sim::new();
    let queue = pool(&sim, PAGE).queue()?;
    let buffer = queue.alloc_transient(1000)?;
    assert!(address(&buffer.handle()?).is_some());
    assert_eq!((buffer.len(), buffer.allocation_size()), (1000, 1024));
    assert!(buffer.properties().satisfies(Properties::DEVICE));
    assert!(!sim.take_log().iter().any(|call| matches!(call, Call::Hold { .. })));
    drop(buffer);
    assert_eq!(queue.pool().stats().reservations, 0);
    Ok(())
}

#[test]
fn at_the_budget_the_queue_is_parked_and_the_thread_is_not() -> Result<()> {
    let pool = host_pool(PAGE)?;
    let [parked, other] = queues(&pool);
    let all = other.alloc(PAGE)?;
    let buffer = parked.alloc_transient(MIB)?;
    let (handle, (report, read)) = (buffer.handle()?, mpsc::channel());
    let theirs = handle.clone();
    parked.submit([&buffer], move |[bytes]| {
        report.send((words(&theirs), bytes.as_ptr().addr() as u64)).unwrap();
    })?;
    let ran = parked.record()?;
    until(|| refusals(&pool) >= 2);
    assert!(!ran.is_complete()? && address(&handle).is_none());

    drop(all);
    ran.synchronize(patience())?;
    let at = address(&handle).unwrap();
    assert_eq!(read.recv().unwrap(), ([at, handle.generation()], at));
    assert_eq!(pool.stats().peak_committed_bytes, PAGE);
    Ok(())
}

#[test]
fn a_program_of_many_budgets_is_enqueued_ahead_and_runs_within_one() -> Result<()> {
    let pool = host_pool(PAGE)?;
    let (queue, start, (report, sums)) = (pool.queue()?, Semaphore::new(0)?, mpsc::channel());
    queue.wait_for(&start.at(1))?;
    let mut last = queue.alloc_transient(MIB)?;
    queue.submit([&last], |[bytes]| bytes[0] = 0)?;
    for _ in 0..200 {
        let next = queue.alloc_transient(MIB)?;
        queue.submit_reading([&last], [&next], |[from], [to]| to[0] = from[0] + 1)?;
        last = next;
    }
    queue.submit([&last], move |[bytes]| report.send(bytes[0]).unwrap())?;
    drop(last);
    assert_eq!(pool.stats().committed_bytes, 0, "none of them has run");

    start.signal(1)?;
    queue.synchronize(patience())?;
    assert_eq!(sums.recv().unwrap(), 200);
    assert_eq!((pool.stats().peak_committed_bytes, pool.stats().reservations), (PAGE, 0));
    pool.close(patience())
}

#[test]
fn a_later_transient_does_not_take_what_a_parked_one_needs() -> Result<()> {
    let pool = host_pool(PAGE)?;
    let [queue, other] = queues(&pool);
    let half = other.alloc(MIB)?;
    drop(queue.alloc_transient(PAGE)?);
    let small = queue.alloc_transient(KIB)?;
    assert!(address(&small.handle()?).is_none());
    drop(half);
    queue.synchronize(patience())?;
    assert!(address(&small.handle()?).is_some());
    Ok(())
}

#[test]
fn a_parked_transient_takes_no_memory_that_is_still_in_use() -> Result<()> {
    let sim = Sim::new();
    sim.set_pace(Pace::WhenAwaited);
    let pool = pool(&sim, PAGE);
    let [parked, other] = queues(&pool);
    let all = other.alloc(PAGE)?;
    let (handle, _buffer) = parked.alloc_transient(PAGE).and_then(|it| Ok((it.handle()?, it)))?;
    let kernel = Kernel::on(&other);
    drop(all);
    until(|| pool.stats().stalls > 0);
    assert!(address(&handle).is_none());
    drop(kernel);
    parked.synchronize(patience())?;
    assert!(address(&handle).is_some());
    Ok(())
}

#[test]
fn another_queue_and_the_host_wait_for_the_allocation() -> Result<()> {
    let pool = host_pool(PAGE)?;
    let [parked, reader, other] = queues(&pool);
    let all = other.alloc(PAGE)?;
    let buffer = parked.alloc_transient(4096)?;
    reader.submit([&buffer.view(100, 3)?], |[bytes]| bytes.copy_from_slice(b"abc"))?;
    let early = buffer.read_bytes(fencepool::Deadline::NOW, |_| ());
    assert_error(early, ErrorKind::TimedOut, "deadline");
    drop((all, parked));
    assert_eq!(buffer.read_bytes(patience(), |bytes| bytes[100..103].to_vec())?, b"abc");
    Ok(())
}

#[test]
fn a_parked_allocation_that_fails_fails_its_queue_with_the_cause() -> Result<()> {
    let brief = Pool::builder(&Device::host()).budget(PAGE).timeout(Duration::from_millis(1));
    let cases = [(brief.build()?, ErrorKind::TimedOut), (host_pool(PAGE)?, ErrorKind::Closed)];
    for (pool, kind) in cases {
        let [parked, other] = queues(&pool);
        let all = other.alloc(PAGE)?;
        let buffer = parked.alloc_transient(MIB)?;
        if kind == ErrorKind::Closed {
            parked.submit([&buffer], |_| unreachable!("it has no memory"))?;
            _ = pool.close(fencepool::Deadline::NOW);
        }
        let words = if kind == ErrorKind::Closed { "closed" } else { "over budget" };
        assert_error(parked.synchronize(patience()), kind, words);
        assert_error(buffer.handle()?.memory(), kind, words);
        drop((buffer, all));
        assert_eq!((pool.stats().reserved_bytes, pool.stats().quarantined_bytes), (0, 0));
    }
    Ok(())
}

#[test]
fn a_parked_allocation_gives_up_when_its_queue_fails() -> Result<()> {
    let (pool, semaphore) = (host_pool(PAGE)?, Semaphore::new(0)?);
    let queue = pool.queue()?;
    queue.wait_for(&semaphore.at(1))?;
    let buffer = queue.alloc_transient(MIB)?;
    semaphore.fail(unplugged());
    let handle = buffer.handle()?;
    until(|| handle.memory().is_err());
    assert_error(handle.memory(), ErrorKind::Failed, "unplugged");
    assert_eq!(pool.stats().committed_bytes, 0);
    Ok(())
}

#[test]
fn a_transient_that_can_never_fit_is_an_error_at_once_even_behind_a_gate() -> Result<()> {
    let (queue, semaphore) = (host_pool(PAGE)?.queue()?, Semaphore::new(0)?);
    queue.wait_for(&semaphore.at(1))?;
    assert_error(queue.alloc_transient(2 * PAGE), ErrorKind::TooLarge, "budget");
    let crooked = Request::new(1).alignment(3);
    assert_error(queue.alloc_transient(crooked), ErrorKind::Invalid, "alignment");
    let empty = queue.alloc_transient(0)?;
    semaphore.signal(1)?;
    assert_eq!(empty.read_bytes(patience(), <[u8]>::len)?, 0);
    Ok(())
}

#[test]
fn only_a_transient_resolves_to_a_handle() -> Result<()> {
    let queue = Device::host().queue()?;
    let buffer = queue.alloc_transient(4096)?;
    let Resolved::Handle { handle, offset } = buffer.view(16, 64)?.view(8, 8)?.resolve() else {
        panic!("a view of a transient has a handle");
    };
    assert_eq!((handle.address(), offset), (buffer.handle()?.address(), 24));
    assert_error(buffer.into_raw(), ErrorKind::Unsupported, "no address");
    assert_error(queue.alloc(4096)?.handle(), ErrorKind::Invalid, "transient");
    Ok(())
}

#[test]
fn a_handle_that_survives_its_free_is_stale_also_once_its_place_is_recycled() -> Result<()> {
    let queue = Device::host().queue()?;
    let stale = queue.alloc_transient(256)?.handle()?;
    assert_error(stale.memory(), ErrorKind::Invalid, "stale");
    let mut later = (0..5000).map(|_| queue.alloc_transient(256).unwrap());
    let heir = later.find(|it| it.handle().unwrap().address() == stale.address()).unwrap();
    assert_error(stale.memory(), ErrorKind::Invalid, "stale");
    assert_eq!(words(&stale)[1], heir.handle()?.generation());
    assert_ne!(words(&stale)[1], stale.generation());
    Ok(())
}

#[test]
fn a_handle_is_recycled_only_when_every_user_has_finished() -> Result<()> {
    let sim = Sim::new();
    sim.set_pace(Pace::Immediate);
    let pool = pool(&sim, 8 * PAGE);
    let [home, user] = queues(&pool);
    let buffer = home.alloc_transient(256)?;
    user.use_buffer(&buffer)?;
    let (place, kernel) = (buffer.handle()?.address(), Kernel::on(&user));
    drop(buffer);
    let places = || -> Result<HashSet<u64>> {
        (0..4000).map(|_| Ok(home.alloc_transient(256)?.handle()?.address())).collect()
    };
    let meanwhile = places()?;
    assert!(!meanwhile.contains(&place) && meanwhile.len() <= 1024, "{}", meanwhile.len());
    drop(kernel);
    sim.set_pace(Pace::WhenAwaited);
    pool.close(patience())?;
    assert_eq!(sim.committed_bytes(), 0, "closing gives back the handles too");
    Ok(())
}

#[test]
fn freeing_a_transient_of_many_queues_neither_allocates_nor_calls_the_driver() -> Result<()> {
    let sim = Sim::new();
    let all: [_; 8] = queues(&pool(&sim, PAGE));
    let buffer = all[0].alloc_transient(MIB)?;
    all.iter().for_each(|queue| queue.record_use(&buffer));
    sim.take_log();
    assert_eq!(allocations::during(|| drop(buffer)), 0);
    assert_eq!(sim.take_log(), []);
    Ok(())
}
