//! More threads than cores on real memory, with signals cutting into their waits.
//!
//! Every owner writes its bytes with plain stores. So ThreadSanitizer sees any hand-over that lacks
//! a happens-before edge, and without it the stamps still show an overlap. `STRESS_ROUNDS` sets
//! the length.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::thread;
use std::time::Duration;

use fencepool::arena::{self, Arena, Fixed, Heap};
use fencepool::{Deadline, Device, Frontier, Member, Os, Pool, Request, Reservation, Result};
use fencepool::{Semaphore, SlabPolicy};
use fencepool_testkit::signals::interrupted;

const THREADS: usize = 8;
const UNIT: u64 = 1024;
const ANYONE: &Frontier = &Frontier::new();

fn rounds() -> u64 {
    std::env::var("STRESS_ROUNDS").map_or(60, |rounds| rounds.parse().unwrap())
}

/// Runs each round of `work` on every thread, with a deadline that only a lost wake-up reaches.
fn storm(work: impl Fn(usize, u64, Deadline) -> Result<()> + Sync) {
    let run = |number| {
        for round in 0..rounds() {
            let deadline = Deadline::after(Duration::from_secs(60));
            work(number, round, deadline).unwrap();
            assert!(Deadline::after(Duration::ZERO) < deadline, "a wake-up was lost");
        }
    };
    thread::scope(|threads| {
        (0..THREADS).for_each(|number| drop(threads.spawn(move || interrupted(|| run(number)))));
    });
}

/// Each kind of pool, with room for fewer requests than there are threads.
fn pools() -> impl Iterator<Item = Pool> {
    let slabs = || Member::heap().slabs(SlabPolicy::new().multiple(4 * UNIT));
    let kinds = [
        vec![Member::heap()],
        vec![slabs().shards(2)],
        vec![Member::fixed(4 * UNIT, 256, 3)],
        vec![Member::direct()],
        vec![Member::fixed(UNIT, 256, 2), slabs().sizes(..=3 * UNIT), Member::direct()],
    ];
    [false, true].into_iter().flat_map(move |fair| {
        kinds.clone().map(|members| {
            let builder = Pool::builder(&Device::host()).budget(12 * UNIT).fair(fair);
            members.into_iter().fold(builder, |builder, it| builder.member(it)).build().unwrap()
        })
    })
}

fn request(number: usize, round: u64, deadline: Deadline) -> Request {
    Request::new((1 + (number as u64 + round) % 4) * UNIT).deadline(deadline)
}

/// Writes all of a reservation, lets others run, and reads it back.
///
/// # Safety
///
/// The reservation's bytes start at `first`.
unsafe fn stamp(reservation: &Reservation<'_>, first: NonNull<u8>, number: usize) {
    // SAFETY: the reservation makes them this thread's, which is what is being tested.
    let bytes =
        unsafe { NonNull::slice_from_raw_parts(first, reservation.size() as usize).as_mut() };
    bytes.fill(number as u8);
    thread::yield_now();
    assert!(std::hint::black_box(bytes).iter().step_by(256).all(|&byte| byte == number as u8));
}

fn assert_closes(pool: &Pool) {
    pool.close(Deadline::after(Duration::from_secs(60))).unwrap();
    assert!(Some(pool.stats().peak_committed_bytes) <= pool.stats().budget);
}

#[test]
fn reservations_change_hands_while_the_pool_grows_and_is_trimmed() {
    for pool in pools() {
        storm(|number, round, deadline| {
            let reservation = pool.allocate(request(number, round, deadline), ANYONE)?;
            let (slab, offset) = reservation.locate().unwrap();
            // SAFETY: that is where the reservation lies.
            unsafe {
                stamp(&reservation, slab.host_pointer().unwrap().add(offset as usize), number)
            };
            drop(reservation);
            match round % 16 {
                5 => pool.trim(0)?,
                11 => assert!(pool.stats().committed_bytes <= 12 * UNIT),
                _ => {}
            }
            Ok(())
        });
        assert_closes(&pool);
    }
}

#[test]
fn buffers_change_hands_between_queues_that_threads_share() {
    for pool in pools() {
        let queues = [(); 3].map(|()| pool.queue().unwrap());
        storm(|number, round, deadline| {
            let passing = (round % 8 == 7).then(|| pool.queue()).transpose()?;
            let writer = passing.as_ref().unwrap_or(&queues[number % 3]);
            let (reader, value) = (&queues[round as usize % 3], number as u8);
            let buffer = writer.alloc(request(number, round, deadline))?;
            writer.submit([&buffer], move |[bytes]| bytes.fill(value))?;
            // A closure that panics fails its queue.
            reader.submit([&buffer], move |[bytes]| assert_eq!(bytes[bytes.len() / 2], value))?;
            match round % 4 {
                0 => reader.free(buffer),
                1 => assert_eq!(buffer.with_bytes(deadline, |bytes| bytes[0])?, value),
                // SAFETY: the address is held, and this is its one free.
                2 => unsafe { reader.free_raw(buffer.into_raw()?)? },
                _ => writer.wait(&reader.record()?)?,
            }
            Ok(())
        });
        queues.iter().for_each(|queue| queue.synchronize(Deadline::NEVER).unwrap());
        assert_closes(&pool);
    }
}

#[test]
fn the_static_pools_hand_over_their_arenas() {
    let mut memory = vec![0u8; 24 * UNIT as usize];
    let base = NonNull::from(&mut memory[..]).cast::<u8>().expose_provenance();
    let mut metadata = [[MaybeUninit::uninit(); arena::heap_metadata_size(3)]; 2];
    let ([first, second], half) = (&mut metadata, 12 * UNIT);
    let heap = Heap::<Os>::new(Arena::new(0, half, 256), 3, first).unwrap();
    let fixed = Fixed::<Os>::new(Arena::new(half, half, 256), 4 * UNIT, second).unwrap();
    storm(|number, round, deadline| {
        let (request, timeline) =
            (request(number, round, deadline), arena::timeline(number).unwrap());
        let on_heap = round % 2 == 0;
        let mut held = match on_heap {
            true => heap.allocate(request, ANYONE)?,
            false => fixed.allocate(request, ANYONE)?,
        };
        let first = NonNull::<u8>::with_exposed_provenance(base);
        // SAFETY: the arenas are offsets into `memory`.
        let first = unsafe { first.add(held.address() as usize) };
        // SAFETY: that is where the reservation lies.
        unsafe { stamp(&held, first, number) };
        held.use_until(&timeline.at(round + 1).into());
        drop(held);
        // SAFETY: this stands for a kernel, which has the range until its point completes.
        unsafe { first.write(0xff) };
        let point = timeline.at(round + 1);
        if on_heap {
            heap.complete(point)
        } else {
            fixed.complete(point)
        }
        Ok(())
    });
    assert_eq!([heap.stats().free_bytes, fixed.stats().free_bytes], [half; 2]);
}

#[test]
fn threads_and_their_queues_take_turns_on_a_semaphore() {
    let (device, turn) = (Device::host(), Semaphore::new(0).unwrap());
    let queues = [(); THREADS].map(|()| device.queue().unwrap());
    let mut count = 0u64;
    let place = NonNull::from(&mut count).expose_provenance();
    storm(|number, round, deadline| {
        let (mine, queue) = (round * THREADS as u64 + number as u64, &queues[number]);
        let step = move || {
            // SAFETY: the semaphore gives one turn at a time, which is what is being tested.
            let count = unsafe { NonNull::<u64>::with_exposed_provenance(place).as_mut() };
            assert_eq!(std::mem::replace(count, mine + 1), mine);
        };
        if (round + number as u64).is_multiple_of(3) {
            turn.at(mine).wait(deadline)?;
            step();
            return turn.signal(mine + 1);
        }
        queue.wait_for(&turn.at(mine))?;
        queue.submit([], move |[]| step())?;
        queue.signal(&turn.at(mine + 1))?;
        turn.at(mine + 1).wait(deadline)
    });
    assert_eq!(count, rounds() * THREADS as u64);
}

#[test]
fn a_pool_may_go_while_other_threads_drop_its_buffers() {
    storm(|_, round, deadline| {
        let member = if round % 2 == 0 { Member::heap() } else { Member::fixed(UNIT, 256, 2) };
        let pool = Pool::builder(&Device::host()).budget(2 * UNIT).member(member).build()?;
        let queue = pool.queue()?;
        let (kept, sent) = (queue.alloc(UNIT)?, queue.alloc(UNIT)?);
        queue.submit([&kept], |[bytes]| bytes.fill(7))?;
        thread::scope(|threads| {
            threads.spawn(|| drop(sent));
            drop((queue, pool));
        });
        assert_eq!(kept.with_bytes(deadline, |bytes| bytes[0])?, 7);
        Ok(())
    });
}
