//! Lock-freedom, on the code as it is compiled: a thread is parked ahead of each instruction of an
//! operation, and another has to finish whole operations meanwhile.
//!
//! The processor's trap flag raises a signal after each instruction, and the handler does the
//! parking. It parks once for each instruction in each stack frame, since a thread that is
//! overtaken at every try may rightly retry for ever.

use std::cell::RefCell;
use std::collections::HashSet;
use std::mem::MaybeUninit;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;
use std::{arch, thread};

use fencepool::arena::{self, Arena, Fixed, Heap};
use fencepool::backend::sim::Sim;
use fencepool::{Deadline, Device, Frontier, Member, Notification, Os, Outcome, Point, Pool};
use fencepool::{Reservation, Result};
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

const TRAP_FLAG: i64 = 0x100;
const PATIENCE: Duration = Duration::from_secs(30);
const ANYONE: &Frontier = &Frontier::new();

struct Parking {
    /// Instructions, each with its stack pointer.
    places: HashSet<(i64, i64)>,
    go: SyncSender<()>,
    finished: Receiver<()>,
    patience: Duration,
    held_up: bool,
}

thread_local!(static PARKING: RefCell<Option<Parking>> = const { RefCell::new(None) });

extern "C" fn park(_: i32, _: *mut libc::siginfo_t, context: *mut libc::c_void) {
    // SAFETY: the kernel passes the interrupted thread's context.
    let registers = unsafe { &(*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    let place = (registers[libc::REG_RIP as usize], registers[libc::REG_RSP as usize]);
    PARKING.with_borrow_mut(|parking| {
        if let Some(parking) = parking.as_mut().filter(|parking| !parking.held_up)
            && parking.places.insert(place)
        {
            _ = parking.go.send(());
            parking.held_up = parking.finished.recv_timeout(parking.patience).is_err();
        }
    });
}

fn set_trap_flag(flag: i64) {
    // SAFETY: it changes only that flag, whose signal has a handler.
    unsafe {
        arch::asm!("pushfq", "and [rsp], {}", "or [rsp], {}", "popfq", in(reg) !TRAP_FLAG, in(reg) flag);
    }
}

/// Whether `other` finishes wherever `parked` stands. `parked` must not allocate, since the handler
/// may.
fn finishes_meanwhile(patience: Duration, parked: impl FnOnce(), other: impl Fn() + Send) -> bool {
    let action = SigAction::new(SigHandler::SigAction(park), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler interrupts only `parked`, which shares nothing with it.
    unsafe { sigaction(Signal::SIGTRAP, &action) }.unwrap();
    let ((go, started), (finish, finished)) = (sync_channel(1), sync_channel(1));
    thread::scope(|threads| {
        threads.spawn(move || {
            for () in started {
                other();
                _ = finish.send(());
            }
        });
        PARKING.set(Some(Parking {
            places: HashSet::new(),
            go,
            finished,
            patience,
            held_up: false,
        }));
        set_trap_flag(TRAP_FLAG);
        parked();
        set_trap_flag(0);
        let parking = PARKING.take().unwrap();
        assert!(parking.places.len() > 20, "it was parked at {} places", parking.places.len());
        !parking.held_up
    })
}

fn point(timeline: usize) -> Point {
    arena::timeline(timeline).unwrap().at(1)
}

fn served(outcome: Result<Outcome<Reservation<'_>>>) -> Reservation<'_> {
    outcome.unwrap().ready().expect("a parked thread holds too few blocks to leave none")
}

/// Takes two blocks, by a search and by the steady path, and gives them back by both paths too.
fn cycle<'p>(acquire: impl Fn(&Frontier) -> Result<Outcome<Reservation<'p>>>, own: Point) {
    let (first, second) = (served(acquire(&own.into())), served(acquire(&own.into())));
    assert_ne!(first.address(), second.address());
    drop(first);
    second.release(own);
}

#[test]
fn a_parked_thread_holds_up_nobody_on_the_static_fixed_pool() {
    let mut metadata = [MaybeUninit::uninit(); arena::fixed_metadata_size(8)];
    let pool = Fixed::<Os>::new(Arena::new(0, 8, 1), 1, &mut metadata).unwrap();
    let work = || cycle(|known| pool.acquire(1, known), point(0));
    let parked = || {
        work();
        assert!(pool.acquire_many(&mut [None, None], &point(0).into()).unwrap());
        pool.complete(point(1));
    };
    assert!(finishes_meanwhile(PATIENCE, parked, work));
    assert_eq!(pool.stats().free_bytes, 8);
}

#[test]
fn a_parked_thread_holds_up_nobody_on_a_fixed_pool_that_has_its_slab() {
    let builder = Pool::builder(&Device::new(Sim::new())).member(Member::fixed(256, 256, 8));
    let pool = builder.build().unwrap();
    let queue = pool.queue().unwrap();
    let work = || cycle(|known| pool.acquire(1, known), queue.now());
    work();
    assert!(finishes_meanwhile(PATIENCE, work, work));
    assert_eq!(pool.stats().free_bytes, 8 * 256);
}

#[test]
fn a_thread_parked_in_a_heaps_release_holds_up_nobody() {
    let mut metadata = [MaybeUninit::uninit(); arena::heap_metadata_size(4)];
    let pool = Heap::<Os>::new(Arena::new(0, 8, 1), 4, &mut metadata).unwrap();
    let held = served(pool.acquire(1, ANYONE));
    let other = || drop(served(pool.acquire(1, ANYONE)));
    assert!(finishes_meanwhile(PATIENCE, || held.release(point(0)), other));
    assert_eq!(pool.stats().free_bytes, 8);
}

#[test]
fn a_thread_parked_with_a_heaps_lock_holds_up_no_release() {
    let pool = Pool::builder(&Device::new(Sim::new())).build().unwrap();
    let queue = pool.queue().unwrap();
    let buffers =
        std::sync::Mutex::new(Vec::from_iter((0..8000).map(|_| queue.alloc(256).unwrap())));
    // From here on the steady path finds a free, and spare metadata.
    buffers.lock().unwrap().truncate(7990);
    drop(queue.alloc(256));
    let mut taken = None;
    let release = || drop(buffers.lock().unwrap().pop().expect("there is one for each place"));
    assert!(finishes_meanwhile(PATIENCE, || taken = queue.alloc(256).ok(), release));
    assert!(taken.is_some());
}

#[test]
fn a_parked_thread_holds_up_nobody_on_a_notification() {
    let notification = Notification::<Os>::new();
    let work = || {
        let token = notification.begin_observe();
        notification.signal();
        assert!(notification.wait_for_token(token, Deadline::NEVER));
    };
    assert!(finishes_meanwhile(PATIENCE, work, work));
}

#[test]
fn the_check_notices_the_lock_in_a_heaps_acquire() {
    let mut metadata = [MaybeUninit::uninit(); arena::heap_metadata_size(4)];
    let pool = Heap::<Os>::new(Arena::new(0, 8, 1), 4, &mut metadata).unwrap();
    let work = || drop(served(pool.acquire(1, ANYONE)));
    assert!(!finishes_meanwhile(Duration::from_millis(300), work, work));
}
