//! Random operations against the oracle, and the same with each driver call failed in turn.

use fencepool::Stats;
use fencepool_testkit::drive::{self, Judged};
use fencepool_testkit::op::{self, Op, Setup, Shape, WIDTH};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

/// Runs `test` on `cases` inputs, always the same ones, and shrinks any that fails. `PROPTEST_CASES`
/// and `PROPTEST_RNG_SEED` ask for others.
fn check(cases: u32, adjust: impl Fn(Setup) -> Setup, test: impl Fn(Setup, &[Op])) {
    let mut config = ProptestConfig {
        failure_persistence: None,
        max_shrink_iters: 4000,
        ..ProptestConfig::default()
    };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let records = (any::<[u8; WIDTH]>(), vec(any::<[u8; WIDTH]>(), 0..160));
    let scripts = records.prop_map(|(setup, ops)| {
        let setup = adjust(Setup::decode(setup));
        (setup, ops.into_iter().map(|op| Op::decode(op, setup)).collect::<Vec<_>>())
    });
    let result = TestRunner::new(config).run(&scripts, |(setup, ops)| {
        test(setup, &ops);
        Ok(())
    });
    result.unwrap_or_else(|error| panic!("{error}"));
}

fn on_pool(setup: Setup, ops: &[Op]) {
    drive::pool(setup, ops);
}

#[test]
fn frontiers_behave_as_maps_do() {
    let mut random = fastrand::Rng::with_seed(1);
    drive::frontiers(&(0..6000).map(|_| random.u8(..)).collect::<Vec<_>>());
}

#[test]
fn static_pools_keep_their_promises() {
    check(150, |setup| setup, |setup, ops| _ = drive::arena(setup, ops));
}

#[test]
fn static_pools_keep_their_promises_when_timelines_fail() {
    check(60, |setup| Setup { faults: true, ..setup }, |setup, ops| _ = drive::arena(setup, ops));
}

#[test]
fn pools_keep_their_promises() {
    check(150, |setup| setup, on_pool);
}

#[test]
fn pools_keep_their_promises_under_faults() {
    check(60, |setup| Setup { faults: true, ..setup }, on_pool);
}

#[test]
fn pools_and_semaphores_keep_their_promises() {
    check(40, |setup| Setup { semaphores: true, ..setup }, on_pool);
}

#[test]
fn pools_and_semaphores_keep_their_promises_under_faults() {
    check(40, |setup| Setup { faults: true, semaphores: true, ..setup }, on_pool);
}

fn script(seed: u64, length: usize, adjust: impl FnOnce(Setup) -> Setup) -> (Setup, Vec<Op>) {
    let mut random = fastrand::Rng::with_seed(seed);
    op::decode(&(0..length * WIDTH).map(|_| random.u8(..)).collect::<Vec<_>>(), adjust)
}

#[test]
fn random_operations_reach_every_outcome() {
    let run = |seed| {
        let (setup, ops) = script(seed, 150, |setup| Setup { faults: seed % 4 == 0, ..setup });
        drive::pool(setup, &ops)
    };
    let runs: Vec<_> = (0..32).map(run).collect();
    let answers: [fn(&Judged) -> u64; 6] = [
        |judged| judged.grew,
        |judged| judged.waited,
        |judged| judged.refused,
        |judged| judged.refused_after_a_failure,
        |judged| judged.nothing_pending,
        |judged| judged.quarantined,
    ];
    let totals = answers.map(|answer| runs.iter().map(|run| answer(&run.judged)).sum::<u64>());
    assert!(!totals.contains(&0), "the oracle has judged only {totals:?}");
    let outcomes: [fn(&Stats) -> u64; 9] = [
        |stats| stats.reused,
        |stats| stats.fresh,
        |stats| stats.needs_wait,
        |stats| stats.exhausted,
        |stats| stats.over_budget,
        |stats| stats.decommits,
        |stats| stats.waits,
        |stats| stats.stalls,
        |stats| stats.quarantined_bytes,
    ];
    let totals = outcomes.map(|outcome| runs.iter().map(|run| outcome(&run.stats)).sum::<u64>());
    assert!(!totals.contains(&0), "{totals:?}");
}

#[test]
fn the_promises_hold_whichever_driver_call_fails() {
    for (seed, shape) in (0..).zip(Shape::ALL) {
        let (setup, ops) = script(seed, 24, |setup| Setup {
            shape,
            pages: 4,
            queues: 2,
            semaphores: seed % 3 == 1,
            ..setup
        });
        fail_each_call(setup, &ops);
    }
}

#[test]
fn the_promises_hold_whichever_call_of_a_move_fails() {
    let tight = |setup| Setup { shape: Shape::Pages, pages: 6, ..setup };
    let scripts = (0..2000).map(|seed| script(seed, 40, tight));
    let moving = scripts.filter(|(setup, ops)| drive::pool(*setup, ops).moved != 0);
    assert_eq!(moving.take(3).map(|(setup, ops)| fail_each_call(setup, &ops)).count(), 3);
}

/// The count of calls can vary with the ids of timelines, so this goes on until none is left.
fn fail_each_call(setup: Setup, ops: &[Op]) {
    for out_of_memory in [false, true] {
        let with_fault = |&after: &u16| {
            drive::pool(setup, &[&[Op::Fault { after, out_of_memory }], ops].concat()).faulted
        };
        let calls = (0..).take_while(with_fault).count();
        assert!(calls > 10, "{setup:?} makes only {calls} calls");
    }
}
