//! States that make an operation as slow as it gets, each with the answer that it must still give.

use std::mem::MaybeUninit;

use fencepool::arena::{self, Arena, TIMELINES};
use fencepool::{Deadline, Frontier, Outcome, Request, Reservation, Result, Timeline};

use crate::meter::Meter;
use crate::platform::Bare;

type Heap<'m> = arena::Heap<'m, Bare>;
type Fixed<'m> = arena::Fixed<'m, Bare>;

const UNIT: u64 = 64;

/// How the worst call may grow with the ranges.
#[derive(Clone, Copy, PartialEq)]
pub enum Growth {
    Constant,
    Logarithmic,
    Linear,
    /// Linear, but logarithmic under a cap.
    Cappable,
}

pub struct Run<'a> {
    pub ranges: u64,
    pub cap: Option<u32>,
    pub meter: &'a mut Meter,
}

type Pattern = (&'static str, Growth, fn(Run));

pub const PATTERNS: [Pattern; 20] = [
    ("heap `acquire`: best fit among 37 doublings", Growth::Logarithmic, best_fit),
    ("heap `acquire`: every release still to file", Growth::Cappable, backlog),
    ("heap `acquire`: every range has just completed", Growth::Cappable, harvest),
    ("heap `acquire`: a run of every range", Growth::Cappable, long_run),
    ("heap `acquire`: every hole too small", Growth::Cappable, small_holes),
    ("heap `acquire`: every range waits for 8 timelines", Growth::Cappable, wide_frontiers),
    ("heap `acquire`: two timelines in opposite orders", Growth::Cappable, crossed),
    ("heap `acquire`: out of metadata", Growth::Cappable, out_of_metadata),
    ("heap `allocate`: times out, every hole too small", Growth::Linear, heap_time_out),
    ("heap `stats`: every release still to file", Growth::Linear, heap_stats),
    ("heap `release`: 8 timelines", Growth::Constant, heap_release),
    ("fixed `acquire`: the block last released", Growth::Constant, fixed_steady),
    ("fixed `acquire`: all pending, on every timeline and pair", Growth::Constant, fixed_pending),
    ("fixed `acquire`: only the deepest block has completed", Growth::Cappable, fixed_deep),
    ("fixed `acquire`: every block waits for 8 timelines", Growth::Cappable, fixed_wide),
    ("fixed `acquire`: two timelines in opposite orders", Growth::Cappable, fixed_crossed),
    ("fixed `acquire_many`: 8 blocks, the deepest", Growth::Linear, fixed_many),
    ("fixed `stats`", Growth::Linear, fixed_stats),
    ("fixed `release`: 8 timelines", Growth::Constant, fixed_release),
    ("`complete` and `fail`, with an observer", Growth::Constant, progress),
];

impl Run<'_> {
    /// Repeats a request until it is answered, which it must be within a few calls for each range.
    fn ask<'p>(
        &mut self,
        size: u64,
        served: bool,
        acquire: impl Fn(Request) -> Result<Outcome<Reservation<'p>>>,
    ) -> Option<Reservation<'p>> {
        let mut request = self.cap.into_iter().fold(Request::new(size), Request::work);
        for _ in 0..16 * self.ranges {
            match self.meter.call(|| acquire(request)).expect("a valid request") {
                Outcome::CallAgain(from) => request = request.resume(from),
                outcome => {
                    let granted = outcome.ready();
                    assert_eq!(granted.is_some(), served, "the wrong answer");
                    return granted;
                }
            }
        }
        panic!("capped work makes no progress");
    }

    fn heap<'m>(&self, units: u64, metadata: &'m mut Vec<MaybeUninit<u8>>) -> Heap<'m> {
        let most = self.ranges as usize;
        *metadata = Box::new_uninit_slice(arena::heap_metadata_size(most)).into_vec();
        Heap::new(Arena::new(0, units * UNIT, UNIT), most, metadata).expect("a valid heap")
    }

    /// Every block is released at the frontier that `death` gives for its number.
    fn fixed<'m>(
        &self,
        metadata: &'m mut Vec<MaybeUninit<u8>>,
        death: impl Fn(u64) -> Frontier,
    ) -> Fixed<'m> {
        let size = arena::fixed_metadata_size(self.ranges as usize);
        *metadata = Box::new_uninit_slice(size).into_vec();
        let pool = Fixed::new(Arena::new(0, self.ranges * UNIT, UNIT), UNIT, metadata);
        let pool = pool.expect("a valid pool");
        let take = |_| pool.allocate(now(UNIT), &Frontier::new()).expect("room");
        release((0..self.ranges).map(take).collect(), |at| Some(death(at)));
        pool
    }

    /// Cuts a heap into single units, and releases those that `death` gives a frontier.
    fn cut(&self, pool: &Heap, death: impl Fn(u64) -> Option<Frontier>) {
        let take = |_| pool.allocate(now(UNIT), &Frontier::new()).expect("room");
        release((0..self.ranges).map(take).collect(), death);
    }
}

fn release(held: Vec<Reservation>, death: impl Fn(u64) -> Option<Frontier>) {
    for (at, mut reservation) in (0..).zip(held) {
        match death(at) {
            Some(death) => reservation.use_until(&death),
            None => std::mem::forget(reservation),
        }
    }
}

fn now(size: u64) -> Request {
    Request::new(size).deadline(Deadline::NOW)
}

fn line(number: u64) -> Timeline {
    arena::timeline(number as usize % TIMELINES).expect("a remainder")
}

fn on_first(timelines: u64, epoch: u64) -> Frontier {
    (0..timelines).map(|number| line(number).at(epoch)).collect()
}

/// Goes through every timeline and every pair, and never gives neighbours the same frontier.
fn spread(at: u64) -> Frontier {
    [line(at).at(at + 1), line(at / 8).at(at + 1)].into_iter().collect()
}

/// No range is within reach of the requester, but every large group of them seems to have one.
fn crossing(at: u64) -> Frontier {
    [line(0).at(1 + at % 2), line(1).at(2 - at % 2)].into_iter().collect()
}

/// Cuts a heap, files the releases, reports progress, and asks for `units`.
fn on_heap(
    mut run: Run,
    death: impl Fn(u64) -> Option<Frontier>,
    completed: Frontier,
    (units, requester, served): (u64, Frontier, bool),
) {
    let mut metadata = Vec::new();
    let pool = run.heap(run.ranges, &mut metadata);
    run.cut(&pool, death);
    pool.stats();
    completed.points().iter().for_each(|&point| pool.complete(point));
    run.ask(units * UNIT, served, |request| pool.acquire(request, &requester));
}

fn best_fit(run: Run) {
    let all = on_first(8, u64::MAX);
    on_heap(run, |at| Some(spread(at)), Frontier::new(), (1, all, true));
}

fn backlog(mut run: Run) {
    let mut metadata = Vec::new();
    let pool = run.heap(run.ranges, &mut metadata);
    run.cut(&pool, |at| Some(spread(at)));
    run.ask(UNIT, false, |request| pool.acquire(request, &Frontier::new()));
}

fn harvest(run: Run) {
    let all = (run.ranges, Frontier::new(), true);
    on_heap(run, |at| Some(spread(at)), on_first(8, u64::MAX), all);
}

fn long_run(run: Run) {
    let all = (run.ranges, on_first(8, u64::MAX), true);
    on_heap(run, |at| Some(spread(at)), Frontier::new(), all);
}

fn small_holes(run: Run) {
    let two = (2, on_first(8, u64::MAX), false);
    on_heap(run, |at| (at % 2 == 0).then(|| spread(at / 2)), Frontier::new(), two);
}

fn wide_frontiers(run: Run) {
    let all_but_one = (1, on_first(7, u64::MAX), false);
    on_heap(run, |at| Some(on_first(8, at + 1)), Frontier::new(), all_but_one);
}

fn crossed(run: Run) {
    on_heap(run, |at| Some(crossing(at)), on_first(2, 1), (1, Frontier::new(), false));
}

/// The only neighbours that can be merged, to free a node, are at the far end of the heap.
fn out_of_metadata(mut run: Run) {
    let mut metadata = Vec::new();
    let (holes, nobody) = (run.ranges - 1, Frontier::new());
    let pool = run.heap(2 * holes + 32, &mut metadata);
    let take = |units| pool.allocate(now(units * UNIT), &nobody).expect("room");
    for at in 0..holes - 1 {
        take(1).release(line(0).at(at + 1));
        std::mem::forget(take(1));
    }
    // One of these uses up the few nodes that a heap has to spare.
    for epoch in 1..=16 {
        let granted = run.ask(UNIT, true, |request| pool.acquire(request, &nobody));
        granted.expect("served").release(line(1).at(epoch));
    }
}

fn heap_time_out(run: Run) {
    let (mut metadata, all) = (Vec::new(), on_first(8, u64::MAX));
    let pool = run.heap(run.ranges, &mut metadata);
    run.cut(&pool, |at| (at % 2 == 0).then(|| spread(at / 2)));
    pool.stats();
    assert!(run.meter.call(|| pool.allocate(now(2 * UNIT), &all)).is_err());
}

fn heap_stats(run: Run) {
    let mut metadata = Vec::new();
    let pool = run.heap(run.ranges, &mut metadata);
    run.cut(&pool, |at| Some(spread(at)));
    assert_eq!(run.meter.call(|| pool.stats()).pending_bytes, run.ranges * UNIT);
}

fn release_all(run: Run, take: impl Fn() -> Reservation<'static>) {
    for mut reservation in (0..run.ranges).map(|_| take()).collect::<Vec<_>>() {
        reservation.use_until(&on_first(8, 1));
        run.meter.call(|| reservation.release(line(7).at(2)));
    }
}

fn heap_release(run: Run) {
    let pool = &*Box::leak(Box::new(run.heap(run.ranges, Box::leak(Box::default()))));
    let _observer = pool.notification().begin_observe();
    release_all(run, || pool.allocate(now(UNIT), &Frontier::new()).expect("room"));
}

fn fixed_release(run: Run) {
    let pool = &*Box::leak(Box::new(run.fixed(Box::leak(Box::default()), |_| Frontier::new())));
    let _observer = pool.notification().begin_observe();
    release_all(run, || pool.allocate(now(UNIT), &Frontier::new()).expect("room"));
}

fn on_fixed(mut run: Run, death: impl Fn(u64) -> Frontier, requester: Frontier, served: bool) {
    let mut metadata = Vec::new();
    let pool = run.fixed(&mut metadata, death);
    run.ask(UNIT, served, |request| pool.acquire(request, &requester));
}

fn fixed_steady(run: Run) {
    on_fixed(run, |at| on_first(1, at + 1), on_first(1, u64::MAX), true);
}

fn fixed_pending(run: Run) {
    on_fixed(run, |at| spread(at + 64), on_first(8, 1), false);
}

fn fixed_deep(run: Run) {
    on_fixed(run, |at| on_first(1, at + 1), on_first(1, 1), true);
}

fn fixed_wide(run: Run) {
    on_fixed(run, |at| on_first(8, at + 1), on_first(7, u64::MAX), false);
}

fn fixed_crossed(run: Run) {
    on_fixed(run, crossing, on_first(2, 1), false);
}

fn fixed_many(run: Run) {
    let mut metadata = Vec::new();
    let pool = run.fixed(&mut metadata, |at| on_first(1, at + 1));
    let (mut blocks, requester) = ([const { None }; 8], on_first(1, 8));
    assert!(run.meter.call(|| pool.acquire_many(&mut blocks, &requester)).expect("eight fit"));
}

fn fixed_stats(run: Run) {
    let mut metadata = Vec::new();
    let pool = run.fixed(&mut metadata, spread);
    assert_eq!(run.meter.call(|| pool.stats()).pending_bytes, run.ranges * UNIT);
}

fn progress(run: Run) {
    let mut metadata = Vec::new();
    let pool = run.fixed(&mut metadata, spread);
    let _observer = pool.notification().begin_observe();
    run.meter.call(|| pool.complete(line(0).at(u64::MAX)));
    run.meter.call(|| pool.fail(line(1)));
}
