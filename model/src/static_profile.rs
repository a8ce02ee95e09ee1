//! loom models of the library as it is built without `std`, on a platform like an RTOS's.
//!
//! That profile has its own frontier, which holds every timeline inline, and its own errors and
//! layout of blocks. Here its lock also sleeps, where that of `std` backs off.

#[expect(dead_code, unused_imports, reason = "the other models use the rest")]
mod harness;

use std::mem::MaybeUninit;
use std::process::ExitCode;

use fencepool::arena::{self, Arena, Fixed, Heap, TIMELINES};
use fencepool::internals::shim::Ordering::{Acquire, Release};
use fencepool::internals::shim::execution::without_waiting;
use fencepool::internals::shim::{AtomicU32, futex};
use fencepool::{Deadline, ErrorKind, Frontier, Lock, Platform, Point, Request, Reservation};
use harness::{Cell, Model, both, model, reach};

const MODELS: &[Model] = &[
    model!(heap_acquires_race).spurious_wakes(0).reaches(&["slept"]),
    model!(heap_release_carries_every_timeline).reaches(&["served", "exhausted"]),
    model!(fixed_release_carries_every_timeline).preemptions(3).reaches(&["served", "exhausted"]),
    model!(fixed_release_wakes)
        .preemptions(3)
        .spurious_wakes(0)
        .reaches(&["slept with a deadline"]),
    model!(heap_failure_wakes).spurious_wakes(0).reaches(&["slept with a deadline"]),
    model!(heap_deadline_races_completion).preemptions(3).spurious_wakes(0).reaches(&[
        "slept with a deadline",
        "served",
        "timed out",
    ]),
    model!(heap_pending_only_against_completion).spurious_wakes(0).reaches(&["slept"]),
];

fn main() -> ExitCode {
    let name = |model: &Model| format!("static_profile::{}", model.name);
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let chosen = MODELS.iter().find(|model| arguments == ["--exact".into(), name(model)]);
    match chosen {
        Some(model) => ExitCode::from(u8::from(!model.check())),
        None if arguments == ["--list"] => {
            MODELS.iter().for_each(|model| println!("{}", name(model)));
            ExitCode::SUCCESS
        }
        None => {
            eprintln!("`model/run --static` runs this, with --list or --exact NAME");
            ExitCode::from(2)
        }
    }
}

struct Rtos;

impl Platform for Rtos {
    type Lock = SleepingLock;

    fn now() -> u64 {
        futex::now()
    }

    fn wait(word: &AtomicU32, expected: u32, deadline: Deadline) {
        match deadline {
            Deadline::NEVER => futex::wait(word, expected),
            _ => futex::wait_until(word, expected, deadline.ticks()),
        }
    }

    fn wake_all(word: &AtomicU32) {
        futex::wake_all(word);
    }
}

#[derive(Default)]
struct SleepingLock(AtomicU32);

// SAFETY: the swap admits one holder, and pairs with the one that the last holder left with.
unsafe impl Lock for SleepingLock {
    fn lock(&self) {
        while !self.try_lock() {
            futex::wait(&self.0, 1);
        }
    }

    fn try_lock(&self) -> bool {
        self.0.swap(1, Acquire) == 0
    }

    unsafe fn unlock(&self) {
        self.0.swap(0, Release);
        futex::wake_all(&self.0);
    }
}

const UNIT: u64 = 256;
const ANYONE: &Frontier = &Frontier::new();

fn at(epoch: u64) -> Point {
    arena::timeline(0).unwrap().at(epoch)
}

/// A request whose deadline comes only when the model says so.
fn timed() -> Request {
    futex::stop_clock();
    Request::new(UNIT).deadline(Deadline::at(10))
}

fn on_heap(units: u64, model: impl FnOnce(&Heap<'_, Rtos>)) {
    let mut metadata = vec![MaybeUninit::uninit(); arena::heap_metadata_size(2)];
    model(&Heap::new(Arena::new(0, units * UNIT, UNIT), 2, &mut metadata).unwrap());
}

fn on_a_block(model: impl FnOnce(&Fixed<'_, Rtos>)) {
    let mut metadata = vec![MaybeUninit::uninit(); arena::fixed_metadata_size(1)];
    model(&Fixed::new(Arena::new(0, UNIT, UNIT), UNIT, &mut metadata).unwrap());
}

fn heap_acquires_race() {
    on_heap(2, |pool| {
        let take = || pool.acquire(UNIT, ANYONE).unwrap().ready().expect("there is room for both");
        let (one, other) = both(take, take);
        assert_ne!(one.address(), other.address());
    });
}

/// The next owner sees the last one's writes, and all of its frontier.
fn release_carries_every_timeline<'p>(take: impl Fn(&Frontier) -> Option<Reservation<'p>> + Sync) {
    let all: Frontier = (0..TIMELINES).filter_map(arena::timeline).map(|it| it.at(1)).collect();
    let (mut held, bytes) = (take(ANYONE).unwrap(), Cell::default());
    let release = || {
        bytes.set(1);
        held.use_until(&all);
        without_waiting(|| drop(held));
    };
    let own = || take(&all).inspect(|_| bytes.set(2));
    let (next, ()) = both(own, release);
    assert!(next.iter().all(|next| next.frontier().dominates(&all)), "a timeline was dropped");
    reach(if next.is_some() { "served" } else { "exhausted" });
}

fn heap_release_carries_every_timeline() {
    on_heap(1, |pool| release_carries_every_timeline(|it| pool.acquire(UNIT, it).ok()?.ready()));
}

fn fixed_release_carries_every_timeline() {
    on_a_block(|pool| release_carries_every_timeline(|it| pool.acquire(UNIT, it).ok()?.ready()));
}

fn fixed_release_wakes() {
    on_a_block(|pool| {
        let (held, request) = (pool.allocate(UNIT, ANYONE).unwrap(), timed());
        drop(both(|| pool.allocate(request, &at(1).into()).unwrap(), || held.release(at(1))));
    });
}

fn heap_failure_wakes() {
    on_heap(1, |pool| {
        let request = timed();
        pool.allocate(UNIT, ANYONE).unwrap().release(at(1));
        let (next, ()) = both(|| pool.allocate(request, ANYONE), || pool.fail(at(1).timeline()));
        assert_eq!(next.unwrap_err().kind(), ErrorKind::Quarantined);
    });
}

fn heap_deadline_races_completion() {
    on_heap(1, |pool| {
        let request = timed();
        pool.allocate(UNIT, ANYONE).unwrap().release(at(1));
        let late = || {
            futex::set_clock(10);
            pool.complete(at(1));
        };
        match both(|| pool.allocate(request, ANYONE), late).0 {
            Ok(_) => reach("served"),
            Err(error) => {
                assert_eq!(error.shortage().map(|shortage| shortage.size), Some(UNIT));
                reach("timed out");
            }
        }
    });
}

/// Memory that completes between the search and the count of what is pending still serves it.
fn heap_pending_only_against_completion() {
    on_heap(1, |pool| {
        pool.allocate(UNIT, ANYONE).unwrap().release(at(1));
        let request = Request::new(UNIT).pending_only(true);
        drop(both(|| pool.allocate(request, ANYONE).unwrap(), || pool.complete(at(1))));
    });
}
