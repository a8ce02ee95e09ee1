//! Promise 7: a request fails at once if it can never fit beside quarantined memory, and only then.

use fencepool::backend::sim::{Call, Sim};
use fencepool::{Buffer, Deadline, ErrorKind, Member, Pool, Queue, Request, Result, SlabPolicy};

use crate::simulated::*;

/// Frees buffers behind work that then fails.
fn lose(sim: &Sim, queue: &Queue, buffers: impl IntoIterator<Item = Buffer>) {
    buffers.into_iter().for_each(drop);
    let event = queue.record().unwrap();
    sim.fail(queue.stream(), unplugged());
    assert_error(event.is_complete(), ErrorKind::Failed, "unplugged");
}

/// Allocates these sizes in order, loses every second one, and returns the rest.
fn every_second_lost(sim: &Sim, pool: &Pool, sizes: &[u64]) -> Vec<Buffer> {
    let [healthy, doomed] = queues(pool);
    let mut all: Vec<_> = sizes.iter().map(|&size| healthy.alloc(size).unwrap()).collect();
    let mut second = true;
    let lost = all.extract_if(.., |_| (second ^= true, second).1);
    lose(sim, &doomed, lost.inspect(|buffer| doomed.record_use(buffer)));
    all
}

/// `largest` may yet fit. Anything more never will, and the error gives the `room`.
#[track_caller]
fn assert_room(pool: &Pool, largest: u64, room: u64) {
    let ask = |size| pool.acquire(Request::new(size).growth(false), ANYONE);
    assert!(ask(largest).is_ok());
    assert_error(ask(largest + 1), ErrorKind::Quarantined, &format!("memory is {room} bytes"));
}

#[test]
fn quarantine_pins_only_the_pages_that_it_touches() -> Result<()> {
    let layouts: [(&[u64], u64); 3] =
        [(&[2560, 2304, 256], 5376), (&[7680, 256], 7680), (&[1024, 256, 4096, 256], 4608)];
    for (sizes, room) in layouts {
        let sim = Sim::new();
        let (pool, room) = (pool(&sim, 9 * MIB), room * KIB);
        let live = every_second_lost(&sim, &pool, &Vec::from_iter(sizes.iter().map(|it| it * KIB)));
        assert_room(&pool, room, room);
        drop(live);
        sim.set_pace(fencepool::backend::sim::Pace::Immediate);
        drop(pool.allocate(room, ANYONE)?);
    }
    Ok(())
}

#[test]
fn quarantine_pins_a_whole_slab_and_leaves_what_the_limits_allow() -> Result<()> {
    // The slab has 1 MiB ahead of the lost range, and 2 MiB behind it.
    for (budget, most, largest) in [(7, 9, 2), (9, 9, 5), (9, 2, 5), (9, 1, 2)] {
        let (sim, policy) = (Sim::new(), SlabPolicy::new().smallest(4 * MIB).most(most));
        let pool =
            builder(&sim).budget(budget * MIB).member(Member::heap().slabs(policy)).build()?;
        let _live = every_second_lost(&sim, &pool, &[MIB, MIB, MIB]);
        assert_room(&pool, largest * MIB, 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_slab_counts_once_however_many_ranges_it_has_lost() -> Result<()> {
    let (sim, policy) = (Sim::new(), SlabPolicy::new().smallest(4 * MIB).most(2));
    let pool = builder(&sim).budget(9 * MIB).member(Member::heap().slabs(policy)).build()?;
    let _live = every_second_lost(&sim, &pool, &[MIB; 4]);
    assert_room(&pool, 5 * MIB, MIB);
    Ok(())
}

#[test]
fn the_rest_of_a_dedicated_slab_serves_nobody() -> Result<()> {
    let (sim, member) = (Sim::new(), Member::direct().slabs(SlabPolicy::new().multiple(4 * MIB)));
    let pool = builder(&sim).budget(4 * MIB).member(member).build()?;
    let queue = pool.queue()?;
    lose(&sim, &queue, [queue.alloc(MIB)?]);
    assert_error(pool.acquire(MIB, ANYONE), ErrorKind::Quarantined, "is 0 bytes");
    Ok(())
}

#[test]
fn a_request_for_blocks_counts_those_that_are_lost() -> Result<()> {
    let sim = Sim::new();
    let pool = builder(&sim).member(Member::fixed(KIB, 256, 5)).build()?;
    let (_live, queue) = (every_second_lost(&sim, &pool, &[KIB; 4]), pool.queue()?);
    assert_error(queue.alloc_many(at_once(KIB), 3), ErrorKind::TimedOut, "2048 live");
    assert_error(queue.alloc_many(KIB, 4), ErrorKind::Quarantined, "takes 4096 bytes");
    Ok(())
}

fn refuse_releases(sim: &Sim) {
    sim.set_fault(|call| matches!(call, Call::Release { .. }).then(unplugged));
}

#[test]
fn blocks_that_the_driver_will_not_take_back_are_quarantined_with_their_padding() -> Result<()> {
    let sim = Sim::new();
    let pool = builder(&sim).member(Member::fixed(4 * KIB, 4 * KIB, 2)).build()?;
    drop(pool.allocate(KIB, ANYONE)?);
    refuse_releases(&sim);
    assert_error(pool.trim(0), ErrorKind::Failed, "unplugged");
    assert_eq!(pool.stats().quarantined_bytes, 12 * KIB - 256);
    assert_error(pool.acquire(KIB, ANYONE), ErrorKind::Quarantined, "is 0 bytes");
    Ok(())
}

#[test]
fn closing_waits_for_all_that_is_not_lost() -> Result<()> {
    let sim = with_slabs();
    let pool = pool(&sim, 4 * PAGE);
    let queue = pool.queue()?;
    let kept = queue.alloc(PAGE)?;
    let doomed = pool.queue()?;
    lose(&sim, &doomed, [doomed.alloc(PAGE)?]);
    assert_error(pool.close(Deadline::NOW), ErrorKind::TimedOut, "2097152 live");
    drop(kept);
    assert_error(pool.close(Deadline::NOW), ErrorKind::TimedOut, "2097152 pending");
    sim.complete(queue.stream());
    assert_error(pool.close(Deadline::NOW), ErrorKind::Quarantined, "failed timelines");
    assert_eq!(sim.committed_bytes(), PAGE);
    Ok(())
}

#[test]
fn closing_reports_the_drivers_error_unless_it_has_to_be_called_again() -> Result<()> {
    for is_live in [true, false] {
        let sim = with_slabs();
        let pool = pool(&sim, 4 * PAGE);
        let _live = is_live.then(|| pool.allocate(PAGE, ANYONE)).transpose()?;
        drop(pool.allocate(PAGE, ANYONE)?);
        refuse_releases(&sim);
        let kind = pool.close(Deadline::NOW).unwrap_err().kind();
        assert_eq!(kind, if is_live { ErrorKind::TimedOut } else { ErrorKind::Failed });
    }
    Ok(())
}

#[test]
fn an_aligned_request_waits_for_a_healthy_slab_though_no_new_one_fits() -> Result<()> {
    let sim = Sim::new();
    let slabs = Member::heap().slabs(SlabPolicy::new().smallest(4 * MIB));
    let pool = Pool::builder(&fencepool::Device::new(sim.clone())).member(slabs);
    let pool = pool.budget(9 * MIB).build()?;
    let [healthy, doomed] = queues(&pool);
    let held = healthy.alloc(4 * MIB)?;
    let lost = doomed.alloc(5 * MIB)?;
    lose(&sim, &doomed, [lost]);

    let aligned = Request::new(256).alignment(4 * MIB).deadline(Deadline::NOW);
    assert_eq!(healthy.alloc(aligned).unwrap_err().kind(), ErrorKind::TimedOut);
    drop(held);
    assert_eq!(healthy.alloc(aligned)?.address() % (4 * MIB), 0);
    Ok(())
}

#[test]
fn a_request_sees_the_quarantine_of_a_member_that_nothing_has_looked_at_since() -> Result<()> {
    let sim = Sim::new();
    let members = builder(&sim).member(Member::heap().sizes(..=PAGE)).member(Member::direct());
    let pool = members.budget(2 * PAGE).build()?;
    let [doomed] = queues(&pool);
    drop(doomed.alloc(PAGE)?);
    assert_eq!(pool.stats().pending_bytes, PAGE);
    lose(&sim, &doomed, []);
    let request = Request::new(2 * PAGE).growth(false);
    assert_error(pool.acquire(request, ANYONE), ErrorKind::Quarantined, "quarantined");
    Ok(())
}

#[test]
fn work_ahead_of_a_wait_for_a_failed_stream_completes_and_work_behind_it_is_lost() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 2 * PAGE);
    let [queue, doomed] = queues(&pool);
    let (early, late) = (queue.alloc(PAGE)?, queue.alloc(PAGE)?);
    drop(early);
    let ahead = queue.record()?;
    queue.wait(&doomed.record()?)?;
    drop(late);
    let behind = queue.record()?;
    sim.fail(doomed.stream(), unplugged());
    sim.complete(queue.stream());
    assert!(ahead.is_complete()?);
    assert_error(behind.is_complete(), ErrorKind::Failed, "unplugged");
    assert_room(&pool, PAGE, PAGE);
    Ok(())
}
