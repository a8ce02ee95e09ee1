//! The most stack that each call takes, over random requests that reach the slow paths.

use core::arch::asm;
use core::ffi::CStr;
use core::hint::black_box as any;

use fencepool::arena::{self, Arena};
use fencepool::{Deadline, DeviceWait, FreeList, Frontier, Notification, Outcome, Request};

use crate::board::{Board, Flag, print, print_number};
use crate::{Step, check};

const WORDS: usize = 1536;
const PAINT: u32 = 0x5aa5_c33c;

fencepool::static_pool! {
    static FIXED: Fixed<Board> = Fixed::new(Arena::new(0, 16 * 64, 64), 64);
}
fencepool::static_pool! {
    static HEAP: Heap<Board> = Heap::new(Arena::new(0, 64 * 64, 64), 12, Flag::new());
}

/// The bytes of stack that `call` writes to, with interrupts masked.
#[inline(never)]
fn depth(call: &mut dyn FnMut()) -> usize {
    let top: *mut u32;
    // SAFETY: the words under the stack pointer are RAM that nothing uses while interrupts are
    // masked. The sections end far below them.
    unsafe {
        asm!("cpsid i", "mov {}, sp", out(reg) top);
        (1..=WORDS).for_each(|at| top.sub(at).write_volatile(PAINT));
        any(call)();
        let deepest = (1..=WORDS).rev().find(|&at| top.sub(at).read_volatile() != PAINT);
        asm!("cpsie i");
        4 * deepest.unwrap_or(0)
    }
}

/// The deepest that one call has gone.
#[derive(Default)]
struct Deepest(usize);

impl Deepest {
    fn of(&mut self, mut call: impl FnMut()) {
        self.0 = self.0.max(depth(&mut call));
    }

    fn print(&self, owner: &CStr, call: &CStr) -> Step {
        [c"stack ", owner, c"::", call, c" "].into_iter().for_each(print);
        print_number(self.0);
        print(c"\n");
        check(self.0 < 4 * WORDS, c"a call went past the painted stack")
    }
}

macro_rules! measure {
    ($name:expr, $pool:expr, $largest:expr) => {{
        let (pool, mut state) = (any(&$pool), 1u32);
        let mut below = |limit: u32| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            ((state >> 16) * limit) >> 16
        };
        let mut held = [const { None }; 12];
        let mut calls: [Deepest; 7] = Default::default();
        let [acquire, allocate, release, complete, fail, recover, stats] = &mut calls;
        for step in 0..4000 {
            let timeline = arena::timeline(below(8) as usize).ok_or(c"timelines")?;
            let (now, size) = (timeline.at(step / 16), u64::from(1 + below($largest)));
            let (request, known) =
                (Request::new(size).deadline(Deadline::NOW), Frontier::from(now));
            let request = match below(4) {
                0 => request.work(4),
                1 => request.device_wait(DeviceWait::AfterGrowth),
                _ => request,
            };
            let place = held.get_mut(below(12) as usize).ok_or(c"places")?;
            match (below(32), place.take()) {
                (0, _) => fail.of(|| pool.fail(timeline)),
                (1..=3, _) => recover.of(|| pool.recover(now)),
                (4..=7, _) => complete.of(|| pool.complete(now)),
                (8, _) => stats.of(|| _ = any(pool.stats())),
                (9..=12, None) => allocate.of(|| *place = pool.allocate(request, &known).ok()),
                (_, None) => acquire.of(|| {
                    *place = match pool.acquire(request, &known) {
                        Ok(Outcome::NeedsWait(range)) => Some(range),
                        other => other.ok().and_then(Outcome::ready),
                    }
                }),
                (_, Some(mut range)) => {
                    let others = (0..below(4)).filter_map(|_| arena::timeline(below(8) as usize));
                    range.use_until(&others.map(|it| it.at(step / 16 + 1)).collect());
                    let mut range = Some(range);
                    release.of(|| range.take().into_iter().for_each(|it| it.release(now)));
                }
            }
        }
        let names =
            [c"acquire", c"allocate", c"release", c"complete", c"fail", c"recover", c"stats"];
        calls.iter().zip(names).try_for_each(|(deepest, call)| deepest.print($name, call))?;
    }};
}

pub fn report() -> Step {
    measure!(c"Heap", HEAP, 512);
    measure!(c"Fixed", FIXED, 64);

    let [mut many, mut pop, mut push, mut signal, mut wait]: [Deepest; 5] = Default::default();
    let mut blocks = [const { None }; 16];
    for count in 1..=blocks.len() {
        let some = blocks.get_mut(..count).ok_or(c"blocks")?;
        many.of(|| _ = any(FIXED.acquire_many(some, &Frontier::new())));
        some.fill_with(|| None);
    }
    let (list, changed) = (FreeList::<2>::new(), Notification::<Board>::new());
    pop.of(|| _ = any(any(&list).pop()));
    push.of(|| _ = any(any(&list).push(any(0))));
    let _observer = changed.begin_observe();
    signal.of(|| any(&changed).signal());
    wait.of(|| _ = any(changed.wait_for_token(changed.begin_observe(), any(Deadline::NOW))));
    many.print(c"Fixed", c"acquire_many")?;
    pop.print(c"FreeList", c"pop")?;
    push.print(c"FreeList", c"push")?;
    signal.print(c"Notification", c"signal")?;
    wait.print(c"Notification", c"wait_for_token")
}
