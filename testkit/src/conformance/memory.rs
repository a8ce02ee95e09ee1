//! Checks of the pool protocol on a backend's memory.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use fencepool::{ErrorKind, Frontier, Outcome, Pool, Properties, Request, Reservation};

use super::PoolKind;
use super::rig::{ROOM, Rig, Stop, a_moment, assert_fails, needing, patience};

super::checks![
    live_reservations_are_disjoint_and_inside_their_slabs,
    addresses_have_the_alignment_asked_for,
    the_budget_refuses_one_more_and_a_release_lifts_that,
    a_time_out_says_where_the_memory_is,
    a_release_wakes_a_blocked_request,
    closing_fails_blocked_and_later_requests,
    impossible_requests_fail_at_once,
    an_empty_request_takes_nothing,
    trim_returns_what_is_idle_and_keeps_what_is_live,
    reserve_commits_ahead_of_need,
    idle_pieces_make_room_for_the_whole_budget,
    racing_threads_never_hold_more_than_the_budget,
    bytes_survive_their_neighbours_and_a_trim,
];

const ANYONE: &Frontier = &Frontier::new();

fn take(rig: &Rig, count: u64) -> Result<Vec<Reservation<'_>>, Stop> {
    (0..count).map(|_| Ok(rig.pool.allocate(rig.unit, ANYONE)?)).collect()
}

fn live_reservations_are_disjoint_and_inside_their_slabs(rig: &Rig) -> Result<(), Stop> {
    let mut live = Vec::new();
    for size in [1, 70_001, rig.unit / 2 + 3, 1024] {
        let reservation = rig.pool.allocate(size, ANYONE)?;
        assert!(reservation.size() >= size);
        assert_eq!(reservation.size(), rig.pool.conform(size)?.size);
        live.push(reservation);
    }
    let mut places = Vec::new();
    for reservation in &live {
        let (slab, offset) = reservation.locate().expect("a reservation has a slab");
        assert!(offset + reservation.size() <= slab.size(), "{reservation:?} is outside {slab:?}");
        assert!(slab.address().is_none_or(|base| base + offset == reservation.address()));
        places.push((slab.handle(), offset, offset + reservation.size()));
    }
    places.sort_unstable();
    assert!(places.windows(2).all(|two| two[0].0 != two[1].0 || two[0].2 <= two[1].1), "{live:?}");
    let stats = rig.pool.stats();
    assert_eq!(
        (stats.reservations, stats.reserved_bytes),
        (4, live.iter().map(|r| r.size()).sum())
    );
    rig.assert_balanced();
    Ok(())
}

fn addresses_have_the_alignment_asked_for(rig: &Rig) -> Result<(), Stop> {
    let most = rig.pool.capabilities().map(|can| can.largest_alignment).max().unwrap_or(1);
    let mut live = Vec::new();
    for alignment in [1, 4096, 1 << 16].map(|alignment: u64| alignment.min(most)) {
        let reservation = rig.pool.allocate(Request::new(1300).alignment(alignment), ANYONE)?;
        let (slab, offset) = reservation.locate().expect("a reservation has a slab");
        assert_eq!((slab.address().unwrap_or(0) + offset) % alignment.max(256), 0);
        live.push(reservation);
    }
    Ok(())
}

fn the_budget_refuses_one_more_and_a_release_lifts_that(rig: &Rig) -> Result<(), Stop> {
    let mut live = take(rig, ROOM)?;
    assert_eq!(rig.pool.stats().fresh, ROOM);
    match rig.pool.acquire(rig.unit, ANYONE)? {
        Outcome::Exhausted if rig.kind == PoolKind::Fixed => {}
        Outcome::OverBudget if rig.kind != PoolKind::Fixed => {}
        other => panic!("a full pool answered {other:?}"),
    }
    live.pop();
    match rig.pool.acquire(rig.unit, ANYONE)? {
        Outcome::Reused(_) if rig.caches() => assert_eq!(rig.pool.stats().decommits, 0),
        Outcome::Fresh(_) if !rig.caches() => {}
        other => panic!("after a release, the pool answered {other:?}"),
    }
    Ok(())
}

fn a_time_out_says_where_the_memory_is(rig: &Rig) -> Result<(), Stop> {
    let _live = take(rig, ROOM)?;
    let refused = rig.pool.allocate(Request::new(rig.unit).deadline(a_moment()), ANYONE);
    let error = assert_fails(refused, ErrorKind::TimedOut);
    let short = error.shortage().expect("a time-out has a shortage");
    assert_eq!((short.size, short.live_bytes, short.pending_bytes), (rig.unit, ROOM * rig.unit, 0));
    assert_eq!(short.over_budget, rig.kind != PoolKind::Fixed);
    assert_eq!(short.budget, rig.pool.stats().budget);
    Ok(())
}

/// Returns once a request has been refused twice, the second time as an observer.
pub fn await_refusals<T>(pool: &Pool, blocked: &thread::ScopedJoinHandle<'_, T>) {
    let refusals = || pool.stats().exhausted + pool.stats().over_budget;
    while refusals() < 2 && !blocked.is_finished() {
        thread::yield_now();
    }
}

fn a_release_wakes_a_blocked_request(rig: &Rig) -> Result<(), Stop> {
    let mut live = take(rig, ROOM)?;
    thread::scope(|threads| {
        let blocked = threads.spawn(|| woken(|| rig.pool.allocate(rig.unit, ANYONE).map(drop)));
        await_refusals(&rig.pool, &blocked);
        assert!(!blocked.is_finished(), "a full pool served a request");
        live.pop();
        Ok(blocked.join().expect("the request does not panic")?)
    })
}

/// A request tries once more at its deadline, which would hide a lost wake-up.
pub fn woken<T>(request: impl FnOnce() -> T) -> T {
    let deadline = patience();
    let result = request();
    assert!(fencepool::Deadline::after(Default::default()) < deadline, "it was never woken");
    result
}

fn closing_fails_blocked_and_later_requests(rig: &Rig) -> Result<(), Stop> {
    let _live = take(rig, ROOM)?;
    thread::scope(|threads| {
        let blocked = threads.spawn(|| woken(|| rig.pool.allocate(rig.unit, ANYONE).map(drop)));
        await_refusals(&rig.pool, &blocked);
        assert_fails(rig.pool.close(a_moment()), ErrorKind::TimedOut);
        assert_fails(blocked.join().expect("the request does not panic"), ErrorKind::Closed);
    });
    assert_fails(rig.pool.acquire(1, ANYONE), ErrorKind::Closed);
    assert_eq!(rig.pool.stats().reservations, ROOM);
    Ok(())
}

fn impossible_requests_fail_at_once(rig: &Rig) -> Result<(), Stop> {
    let (queue, before) = (rig.pool.queue()?, rig.pool.stats());
    for size in [u64::MAX - 3, 1 << 47, before.budget.unwrap_or(0) + 1] {
        assert_fails(rig.pool.allocate(size, ANYONE), ErrorKind::TooLarge);
        assert_fails(queue.alloc(size), ErrorKind::TooLarge);
    }
    for request in [0, 3, 1 << 63].map(|alignment| Request::new(256).alignment(alignment)) {
        assert_fails(rig.pool.allocate(request, ANYONE), ErrorKind::Invalid);
        assert_fails(queue.alloc(request), ErrorKind::Invalid);
    }
    assert_eq!(rig.pool.stats(), before);
    Ok(())
}

fn an_empty_request_takes_nothing(rig: &Rig) -> Result<(), Stop> {
    let (queue, before) = (rig.pool.queue()?, rig.pool.stats());
    assert!(queue.alloc(0)?.is_empty());
    assert_eq!(rig.pool.allocate(0, ANYONE)?.size(), 0);
    assert_eq!(rig.pool.stats(), before);
    Ok(())
}

fn trim_returns_what_is_idle_and_keeps_what_is_live(rig: &Rig) -> Result<(), Stop> {
    let mut live = take(rig, ROOM)?;
    let full = rig.pool.stats().committed_bytes;
    live.drain(1..ROOM as usize - 1);
    rig.pool.trim(0)?;
    let kept = if rig.kind == PoolKind::Fixed { full } else { full / ROOM * 2 };
    assert_eq!(rig.pool.stats().committed_bytes, kept);
    assert!(live.iter().all(|reservation| reservation.locate().is_some()));
    live.clear();
    rig.pool.trim(0)?;
    let stats = rig.pool.stats();
    assert_eq!((stats.committed_bytes, stats.peak_committed_bytes), (0, full));
    take(rig, ROOM).map(drop)
}

fn reserve_commits_ahead_of_need(rig: &Rig) -> Result<(), Stop> {
    if rig.kind == PoolKind::Direct {
        assert_fails(rig.pool.reserve(rig.unit), ErrorKind::Unsupported);
        return Ok(());
    }
    let size = if rig.kind == PoolKind::Set { 1024 } else { rig.unit };
    let request = Request::new(size).growth(false);
    assert!(matches!(rig.pool.acquire(request, ANYONE)?, Outcome::Exhausted));
    rig.pool.reserve(size)?;
    assert!(matches!(rig.pool.acquire(request, ANYONE)?, Outcome::Fresh(_)));
    Ok(())
}

fn idle_pieces_make_room_for_the_whole_budget(rig: &Rig) -> Result<(), Stop> {
    let queue = rig.pool.queue()?;
    drop(rig.fill(&queue)?);
    let whole = match rig.kind {
        PoolKind::Fixed => queue.alloc_many(rig.unit, ROOM)?,
        _ => vec![queue.alloc(ROOM * rig.unit)?],
    };
    assert_eq!(rig.pool.stats().reserved_bytes, ROOM * rig.unit, "{whole:?}");
    Ok(())
}

fn racing_threads_never_hold_more_than_the_budget(rig: &Rig) -> Result<(), Stop> {
    let held = AtomicU64::new(0);
    let churn = || {
        let queue = rig.pool.queue()?;
        (0..12).try_for_each(|_| {
            let _buffer = woken(|| queue.alloc(rig.unit))?;
            assert!(held.fetch_add(1, SeqCst) < ROOM, "more buffers than the budget holds");
            queue.record()?;
            held.fetch_sub(1, SeqCst);
            Ok::<_, Stop>(())
        })
    };
    thread::scope(|threads| {
        let all: Vec<_> = (0..ROOM + 2).map(|_| threads.spawn(churn)).collect();
        all.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })
}

fn bytes_survive_their_neighbours_and_a_trim(rig: &Rig) -> Result<(), Stop> {
    const VISIBLE: &str = "memory that the CPU can see";

    let (mut queue, mut request) = (rig.pool.queue()?, Request::new(70_000));
    if queue.alloc(request)?.with_bytes(patience(), |_| ()).is_err() {
        // Device memory is hidden here, so this checks the default pool's pinned memory.
        (queue, request) = (rig.device.queue()?, request.properties(Properties::HOST));
    }
    let mut buffers = Vec::new();
    for value in 1..=ROOM as u8 {
        let buffer = needing(VISIBLE, queue.alloc(request))?;
        needing(VISIBLE, buffer.with_bytes(patience(), |bytes| bytes.fill(value)))?;
        buffers.push((value, buffer));
    }
    buffers.remove(1);
    queue.synchronize(patience())?;
    queue.pool().trim(0)?;
    for (value, buffer) in buffers {
        assert!(buffer.with_bytes(patience(), |bytes| *bytes == [value; 70_000])?);
    }
    Ok(())
}
