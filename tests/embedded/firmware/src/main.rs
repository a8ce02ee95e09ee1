//! Every operation of both static pools, on a Cortex-M4 with no allocator.
//!
//! The panic handler calls a function that does not exist, so this links only if no path to a panic
//! is left. Arguments and pools pass through `black_box`, so that the optimiser has to keep every
//! path for every input, and not just for these.
#![no_std]
#![no_main]

mod board;
mod interrupts;
mod stack;

use core::ffi::CStr;
use core::hint::black_box as any;
use core::mem::MaybeUninit;

use board::{Board, with_interrupt};
use fencepool::arena::{self, Arena, Fixed, Heap};
use fencepool::{Deadline, DeviceWait, ErrorKind, Frontier, Outcome, Platform, Request};

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn a_panic_path_is_left() -> !;
    }
    // The locks of `portable-atomic` check each ordering at run time, which leaves a path.
    if cfg!(feature = "single-core") {
        a_panic_path_is_left()
    } else {
        board::exit(Err(c"a panic"))
    }
}

const SIZE: u64 = 4096;

type Step<T = ()> = Result<T, &'static CStr>;

fn check(holds: bool, otherwise: &'static CStr) -> Step {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// The pools have the same methods. Each has room for one request of `SIZE` when this starts.
macro_rules! exercise {
    ($pool:expr) => {{
        let pool = any($pool);
        let (dma, dsp) =
            arena::timeline(any(0)).zip(arena::timeline(any(1))).ok_or(c"timelines")?;
        let (nobody, request) = (Frontier::new(), Request::new(any(SIZE)).alignment(any(64)));
        let acquire = |request: Request, requester: &Frontier| {
            pool.acquire(any(request), any(requester)).or(Err(c"acquire failed"))
        };
        let allocate = |request: Request| pool.allocate(any(request), any(&nobody));
        let refusal = |request| allocate(request).err().map(|error| any(error).kind());
        check(any(pool.capabilities()).largest == SIZE, c"wrong capabilities")?;
        check(
            refusal(Request::new(SIZE + 1)) == Some(ErrorKind::TooLarge),
            c"too much was served",
        )?;

        // Pending memory goes only to those who are ordered after it, or who accept a wait.
        let mut first = acquire(request, &nobody)?.ready().ok_or(c"no fresh memory")?;
        any((first.address(), first.size()));
        any(&mut first).use_until(any(&dsp.at(1).into()));
        any(first).release(any(dma.at(1)));
        check(matches!(acquire(request, &nobody)?, Outcome::Exhausted), c"reused too early")?;
        let Outcome::NeedsWait(early) =
            acquire(request.device_wait(DeviceWait::AfterGrowth), &nobody)?
        else {
            return Err(c"no wait was offered");
        };
        let mut both: Frontier = any([dma.at(1)]).into_iter().collect();
        any(&mut both).insert(any(dsp.at(1)));
        any(&mut both).join(any(&nobody));
        check(any(&both).dominates(early.frontier()), c"wrong frontier")?;
        check(any(early.frontier()).epoch(any(dsp)) == 1, c"a use was forgotten")?;
        drop(any(early));
        let mut capped = request.work(any(1));
        loop {
            match acquire(capped, &both)? {
                Outcome::CallAgain(from) => capped = capped.resume(from),
                outcome => break check(outcome.ready().is_some(), c"not reused in order")?,
            }
        }

        // A blocked request times out, and is woken by progress that an interrupt reports.
        let soon = || Deadline::at(Board::now() + 2);
        let late = allocate(request.deadline(soon())).err().ok_or(c"no time-out")?;
        let pending = any(&late).shortage().map(|shortage| shortage.pending_bytes);
        check(pending == Some(SIZE), c"wrong shortage")?;
        let token = pool.notification().begin_observe();
        pool.complete(any(dsp.at(1)));
        check(
            pool.notification().wait_for_token(token, any(soon())),
            c"progress was not signalled",
        )?;
        let held = with_interrupt(&|| pool.complete(dma.at(1)), || allocate(request));
        let held = held.or(Err(c"not woken"))?;
        check(
            refusal(request.pending_only(true)) == Some(ErrorKind::OutOfMemory),
            c"overcommitted",
        )?;

        // Failure is not completion.
        held.release(dma.at(2));
        pool.fail(any(dma));
        pool.notification().signal();
        check(refusal(request) == Some(ErrorKind::Quarantined), c"lost memory was served")?;
        check(any(pool.stats()).quarantined_bytes == SIZE, c"wrong accounts")?;
        pool.recover(any(dma.at(2)));
        check(refusal(request).is_none(), c"memory stayed in quarantine after a reset")
    }};
}

#[inline(never)]
fn heap() -> Step {
    let mut metadata = [MaybeUninit::uninit(); arena::heap_metadata_size(16)];
    let arena = Arena::new(0x6000_0000, SIZE, 64);
    let pool = Heap::<Board>::new(any(arena), any(16), any(&mut metadata[..]));
    exercise!(pool.as_ref().or(Err(c"no heap"))?)
}

#[inline(never)]
fn fixed() -> Step {
    let mut metadata = [MaybeUninit::uninit(); arena::fixed_metadata_size(1)];
    let arena = Arena::new(0x6000_0000, SIZE, 64);
    let pool = Fixed::<Board>::new(any(arena), any(SIZE), any(&mut metadata[..]));
    let pool = pool.as_ref().or(Err(c"no fixed pool"))?;
    let all = any(pool).acquire_many(any(&mut [None][..]), any(&Frontier::new()));
    check(matches!(all, Ok(true)), c"no batch")?;
    exercise!(pool)
}

fn main() -> Step {
    #[cfg(feature = "seeded-panic")]
    any(SIZE / any(1));
    heap()?;
    fixed()?;
    interrupts::race()?;
    stack::report()
}
