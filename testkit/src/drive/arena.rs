//! The range allocator and the fixed pool with nothing above them: the static profile's pools.
//!
//! A queue is one of the caller's timelines here, so the oracle knows exactly what the pool does.

use std::mem::MaybeUninit;

use fencepool::arena::{self, Arena, Fixed, Heap, TIMELINES};
use fencepool::{ErrorKind, Frontier, Os, Outcome, Point, Request, Reservation, Result, Stats};

use super::audit::{check_accounts, granted};
use super::verdict::{Answer, fault};
use super::{pick, take};
use crate::op::{Ask, BLOCK, Op, Setup, Shape};
use crate::oracle::{Chunk, Clock, Lane, Need, Oracle, Outlook, Past, Standing, join};

enum Either<'m> {
    Heap(Box<Heap<'m, Os>>),
    Fixed(Box<Fixed<'m, Os>>),
}

macro_rules! either {
    ($pool:expr, $($call:tt)*) => {
        match $pool {
            Either::Heap(pool) => pool.$($call)*,
            Either::Fixed(pool) => pool.$($call)*,
        }
    };
}

struct Run<'pool, 'm> {
    pool: &'pool Either<'m>,
    unit: u64,
    /// The most reservations at a time.
    most: usize,
    /// Whether the heap may have merged ranges whose frontiers differ.
    merged: bool,
    oracle: Oracle,
    live: Vec<Reservation<'pool>>,
    events: Vec<Clock>,
    failed: Vec<Lane>,
}

fn points(clock: &Clock) -> impl Iterator<Item = Point> {
    clock.iter().filter_map(|(lane, &count)| match *lane {
        Lane::Stream(number) => Some(arena::timeline(number)?.at(count)),
        Lane::Semaphore(_) => None,
    })
}

/// Runs `ops` on a heap or a fixed pool of the static profile, and returns its figures.
pub fn arena(setup: Setup, ops: &[Op]) -> Stats {
    let unit = if setup.unit == 1024 { 1 } else { setup.unit };
    let (start, size) = (3 * unit, 16 * setup.pages * unit);
    let (arena, tight) = (Arena::new(start, size, unit), setup.shape == Shape::FewSlabs);
    let most = if tight { setup.pages } else { 16 * setup.pages } as usize;
    let bytes = arena::heap_metadata_size(most).max(arena::fixed_metadata_size(most));
    let mut metadata = vec![MaybeUninit::uninit(); bytes];
    let pool = match setup.shape {
        Shape::Fixed | Shape::Set => {
            Fixed::new(arena, BLOCK * unit, &mut metadata).map(|it| Either::Fixed(it.into()))
        }
        _ => Heap::new(arena, most, &mut metadata).map(|it| Either::Heap(it.into())),
    };
    let (pool, (oracle, live, events, failed)) = (pool.expect("it is valid"), Default::default());
    let mut run = Run { pool: &pool, unit, most, merged: tight, oracle, live, events, failed };
    run.oracle.commit(Chunk { range: start..start + size, slab: start, member: Some(0) });
    let lanes = if setup.queues == 5 { TIMELINES } else { setup.queues };
    // Epochs start just short of where 32 bits, or 63, would wrap.
    for (number, first) in [(1, u64::from(u32::MAX) - 2), (2, i64::MAX as u64 - 2)] {
        run.oracle.order(Lane::Stream(number), &[(Lane::Stream(number), first)].into());
    }
    ops.iter().for_each(|&op| run.apply(op, |queue| Lane::Stream(usize::from(queue) % lanes)));
    let stats = run.audit();
    while !run.live.is_empty() {
        run.release(None, 0);
    }
    run.settle();
    run.acquire(None, Ask::plain(16 * setup.pages));
    run.audit();
    stats
}

impl<'pool> Run<'pool, '_> {
    fn apply(&mut self, op: Op, lane: impl Fn(u8) -> Lane) {
        match op {
            Op::Alloc { queue, ask, .. } => self.acquire(Some(lane(queue)), ask),
            Op::Acquire { queue, ask } => self.acquire(queue.map(lane), ask),
            Op::AllocMany { queue, count } => self.acquire_many(lane(queue), count.into()),
            Op::Launch { queue, buffer: at, .. } | Op::UseUntil { queue, reservation: at } => {
                if let Some(at) = pick(at, self.live.len()) {
                    let work = self.oracle.enqueue(lane(queue));
                    self.oracle.touch(self.live[at].address(), &work);
                    self.live[at].use_until(&points(&work).collect());
                }
            }
            Op::Free { queue, buffer, .. } => self.release(Some(lane(queue)), buffer),
            Op::Release { queue, reservation } => self.release(queue.map(lane), reservation),
            Op::Record { queue } => self.events.push(self.oracle.clock(lane(queue))),
            Op::Wait { queue, event } => {
                if let Some(at) = pick(event, self.events.len()) {
                    self.oracle.order(lane(queue), &self.events[at]);
                }
            }
            Op::Complete { queue } => self.complete(self.oracle.clock(lane(queue))),
            Op::Resume { stall } | Op::Stall { queue: stall } => {
                take(stall, &mut self.events).into_iter().for_each(|event| self.complete(event));
            }
            Op::Settle => self.settle(),
            Op::Audit => _ = self.audit(),
            Op::Fail { queue } => {
                self.failed.push(lane(queue));
                for point in points(&[(lane(queue), 0)].into()) {
                    either!(self.pool, fail(point.timeline()));
                }
            }
            _ => {}
        }
    }

    fn complete(&mut self, mut clock: Clock) {
        points(&clock).for_each(|point| either!(self.pool, complete(point)));
        clock.retain(|lane, _| !self.failed.contains(lane));
        join(&mut self.oracle.done, &clock);
    }

    fn settle(&mut self) {
        self.oracle.clocks.clone().into_values().for_each(|clock| self.complete(clock));
    }

    fn audit(&self) -> Stats {
        let stats = either!(self.pool, stats());
        check_accounts(&self.oracle, &stats, !self.failed.is_empty());
        let exact = stats.pending_bytes + stats.quarantined_bytes == self.oracle.busy();
        assert!(exact || self.merged, "idle memory is counted as pending: {stats:?}");
        stats
    }

    fn known(&self, lane: Option<Lane>) -> Frontier {
        lane.map(|lane| points(&self.oracle.clock(lane)).collect()).unwrap_or_default()
    }

    fn ask(&self, mut request: Request, known: &Frontier) -> Result<Outcome<Reservation<'pool>>> {
        for _ in 0..100_000 {
            match either!(self.pool, acquire(request, known))? {
                Outcome::CallAgain(from) => request = request.resume(from),
                outcome => return Ok(outcome),
            }
        }
        panic!("a capped request never ends");
    }

    fn acquire(&mut self, lane: Option<Lane>, mut ask: Ask) {
        let fixed = matches!(self.pool, Either::Fixed(_));
        if fixed {
            ask =
                Ask { units: ask.units.min(BLOCK), alignment: ask.alignment.min(self.unit), ..ask };
        }
        self.merged |= !fixed && ask.work.is_some();
        let size = ask.size(self.unit);
        let (taken, alignment) =
            (if fixed { BLOCK } else { ask.units }, ask.alignment.max(self.unit));
        let need = Need {
            member: Some(0),
            size: taken * self.unit,
            alignment,
            commit: self.oracle.committed(),
            page: None,
            limit: 0,
            most_slabs: None,
        };
        let outlook = self.oracle.outlook(need, |past| self.standing(lane, past));
        let answer = match self.ask(ask.request(self.unit), &self.known(lane)) {
            Ok(outcome) => {
                let waits = matches!(outcome, Outcome::NeedsWait(_));
                match granted(&mut self.oracle, outcome, (ask, size), lane) {
                    Some(reservation) => {
                        self.live.extend((size != 0).then_some(reservation));
                        assert!(self.live.len() <= self.most);
                        Answer::Served { grew: false, waits }
                    }
                    None if self.live.len() == self.most => return,
                    None => Answer::Refused,
                }
            }
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                return assert!(outlook.soon.is_none(), "{ask:?}: {error}");
            }
            Err(error) if error.kind() == ErrorKind::Quarantined && !self.failed.is_empty() => {
                Answer::Quarantined
            }
            Err(error) => panic!("{error}"),
        };
        // What is left of a merged range waits for all of it, even for a part that has a new owner.
        let is_idle = self.oracle.clocks.values().all(|clock| self.oracle.is_safe(clock, None));
        if !self.merged || is_idle {
            // The arena is all that there is, so it is a budget too.
            let is_hopeless = !outlook.fits_in_the_end && !self.failed.is_empty();
            // Here a capped request searches all before it refuses, but is not held to quarantine.
            let is_hopeless = is_hopeless && ask.work.is_none();
            let ask = if answer == Answer::Refused { Ask { work: None, ..ask } } else { ask };
            let outlook = Outlook { is_hopeless: is_hopeless && alignment == self.unit, ..outlook };
            if let Some(fault) = fault(crate::op::Shape::Slabs, (ask, true), outlook, answer) {
                panic!("{fault}: {answer:?} for {ask:?}, with {outlook:x?}");
            }
        }
    }

    fn standing(&self, requester: Option<Lane>, past: &Past) -> Standing {
        let is_lost = |(lane, &count): (&Lane, &u64)| {
            self.failed.contains(lane) && !self.oracle.is_safe(&[(*lane, count)].into(), None)
        };
        match &past.death {
            death if death.iter().any(is_lost) => Standing::Lost,
            death if self.oracle.is_safe(death, None) => Standing::Complete,
            death if self.oracle.is_safe(death, requester) => Standing::Dominated,
            _ => Standing::Waitable,
        }
    }

    fn acquire_many(&mut self, lane: Lane, count: usize) {
        let Either::Fixed(pool) = self.pool else { return };
        let mut blocks: Vec<_> = (0..count).map(|_| None).collect();
        let served = pool.acquire_many(&mut blocks, &self.known(Some(lane)));
        assert!(served.is_ok() || !self.failed.is_empty(), "{served:?}");
        assert!(blocks.iter().all(|block| block.is_some() == matches!(served, Ok(true))));
        for block in blocks.into_iter().flatten() {
            let asked = (Ask::plain(BLOCK), BLOCK * self.unit);
            self.live.extend(granted(&mut self.oracle, Outcome::Reused(block), asked, Some(lane)));
        }
        if matches!(served, Ok(false)) && self.failed.is_empty() {
            let idle = self.oracle.committed() - self.oracle.reserved().1 - self.oracle.busy();
            assert!(idle < count as u64 * BLOCK * self.unit, "promise 5");
        }
    }

    fn release(&mut self, lane: Option<Lane>, reservation: u8) {
        let Some(reservation) = take(reservation, &mut self.live) else { return };
        let work = lane.map(|lane| self.oracle.enqueue(lane)).unwrap_or_default();
        self.oracle.touch(reservation.address(), &work);
        self.oracle.release(reservation.address());
        if let Some(last_use) = points(&work).next() {
            reservation.release(last_use);
        }
    }
}
