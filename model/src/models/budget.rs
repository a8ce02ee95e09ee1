//! Growth and trim, against each other and against requests (promises 1, 3 and 5).

use fencepool::{Frontier, Member, Outcome, Pool};

use crate::device::{Held, Rig, UNIT, slabs};
use crate::harness::{Model, both, ideal_locks, model, reach};

pub const MODELS: &[Model] = &[
    model!(racing_growth_by_slabs).preemptions(4).reaches(&["the first won", "the second won"]),
    model!(racing_growth_by_pages).preemptions(3).reaches(&["the first won", "the second won"]),
    model!(racing_growth_of_a_fixed_pool).preemptions(3),
    model!(growth_against_a_rollback).preemptions(3).reaches(&["the driver refused"]),
    model!(growth_against_a_lowered_budget).reaches(&["the first won", "the second won"]),
    model!(trim_against_acquire).preemptions(5).reaches(&["reused", "fresh"]),
    model!(trim_against_acquire_of_a_block).reaches(&["reused", "fresh"]),
    model!(growth_and_trim_against_acquire_of_a_block).preemptions(3),
    model!(trim_against_completion).reaches(&["kept", "given back"]),
];

fn acquire<'p>(rig: &Rig, pool: &'p Pool, units: u64) -> Option<Held<'p>> {
    let outcome = pool.acquire(units * UNIT, &Frontier::new()).unwrap();
    reach(if matches!(outcome, Outcome::Reused(_)) { "reused" } else { "fresh" });
    outcome.ready().map(|reservation| rig.hold(reservation))
}

fn one_wins(first: bool, second: bool) {
    assert_ne!(first, second, "there is room for one of them");
    reach(if first { "the first won" } else { "the second won" });
}

fn racing_growth(member: Member) {
    ideal_locks();
    let (rig, pool) = Rig::new(member, 1);
    let (first, second) = both(|| acquire(&rig, &pool, 1), || acquire(&rig, &pool, 1));
    one_wins(first.is_some(), second.is_some());
    drop((first, second));
    rig.finish(&pool);
}

fn racing_growth_by_slabs() {
    racing_growth(slabs());
}

fn racing_growth_by_pages() {
    racing_growth(Member::heap());
}

/// One of them obtains the slab, and each gets a block of it.
fn racing_growth_of_a_fixed_pool() {
    let (rig, pool) = Rig::new(Member::fixed(UNIT, UNIT, 2), 2);
    let take = || acquire(&rig, &pool, 1).expect("there is a block for each");
    drop(both(take, take));
    rig.finish(&pool);
}

/// The driver refuses a second page. Whoever that hits, the other request is served.
fn growth_against_a_rollback() {
    ideal_locks();
    let (rig, pool) = Rig::new(Member::heap(), 2);
    rig.refuse_commit_after(1);
    let (first, second) = both(|| acquire(&rig, &pool, 2), || acquire(&rig, &pool, 2));
    one_wins(first.is_some(), second.is_some());
    drop((first, second));
    rig.finish(&pool);
}

fn growth_against_a_lowered_budget() {
    let (rig, pool) = Rig::new(slabs(), 2);
    let held = acquire(&rig, &pool, 1);
    let (grown, lowered) = both(|| acquire(&rig, &pool, 1), || pool.set_budget(UNIT));
    one_wins(grown.is_some(), lowered.is_ok());
    drop((held, grown));
    rig.finish(&pool);
}

/// The request gets the idle memory or grows again, and is never refused.
fn trim_against(member: Member) {
    let (rig, pool) = Rig::new(member, 1);
    drop(rig.allocate(&pool, UNIT));
    drop(both(|| acquire(&rig, &pool, 1).expect("there is room"), || pool.trim(0).unwrap()));
    rig.finish(&pool);
}

fn trim_against_acquire() {
    ideal_locks();
    trim_against(Member::heap());
}

fn trim_against_acquire_of_a_block() {
    trim_against(Member::fixed(UNIT, UNIT, 1));
}

/// The block comes and goes between two looks of the request, which has room at every moment.
fn growth_and_trim_against_acquire_of_a_block() {
    let (rig, pool) = Rig::new(Member::fixed(UNIT, UNIT, 1), 1);
    let come_and_go = || pool.reserve(UNIT).and_then(|()| pool.trim(0)).unwrap();
    drop(both(|| acquire(&rig, &pool, 1).expect("there is room"), come_and_go));
    rig.finish(&pool);
}

fn trim_against_completion() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let queue = pool.queue().unwrap();
    drop(rig.alloc(&queue, UNIT));
    both(|| pool.trim(0).unwrap(), || rig.complete(&queue));
    reach(if rig.committed_units() == 0 { "given back" } else { "kept" });
    rig.finish(&pool);
}
