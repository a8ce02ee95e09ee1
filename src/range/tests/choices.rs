//! Which of several places a search chooses, and how far it looks. Sizes and places are in units.

use super::super::{Search, Work};
use super::rig::{BASE, Rig, UNIT, WALL, at, idle, units};
use crate::timeline::{Frontier, Reach};
use crate::tuning::LARGE;

const LARGE_UNITS: u64 = LARGE / UNIT;

/// Where a request goes that has no time for more than a glance.
fn glance(rig: &mut Rig, size: u64) -> Option<u64> {
    let known = Frontier::new();
    match rig.ranges.take(units(size), &Reach::new(&known, &*rig.progress), None, &mut Work(4)) {
        Search::Found(claim) => Some((claim.address - BASE) / UNIT),
        _ => None,
    }
}

#[test]
fn only_a_large_request_looks_past_a_fragment_that_is_part_of_a_long_run() {
    let (one, two) = ([at(0, 1)], [at(0, 2)]);
    for (size, is_large) in [(LARGE_UNITS / 2, false), (LARGE_UNITS, true), (2 * LARGE_UNITS, true)]
    {
        let pieces =
            [(size, Some(&one[..])), (4 * size, Some(&two)), WALL, (size * 3 / 2, Some(&one))];
        let place = Rig::laid_out(0, &pieces).place(size, &two);
        assert_eq!(place, Some(if is_large { 5 * size + 1 } else { 0 }), "{size}");
    }
}

#[test]
fn a_glance_leaves_a_bin_that_is_crowded_with_ranges_just_too_small() {
    let pieces = [&[idle(100), WALL][..], &[idle(64), WALL].repeat(20)].concat();
    assert_eq!(glance(&mut Rig::laid_out(0, &pieces), 65), Some(0));
}

#[test]
fn a_glance_looks_behind_a_few_ranges_just_too_small() {
    for small in 1..=3 {
        let pieces =
            [&[idle(65), WALL][..], &[idle(64), WALL].repeat(small), &[idle(100)]].concat();
        assert_eq!(glance(&mut Rig::laid_out(0, &pieces), 65), Some(0), "{small}");
    }
}

#[test]
fn the_best_fit_takes_no_time_for_larger_extents_or_a_crowded_bin() {
    let death = [at(0, 1)];
    for crowd in [LARGE_UNITS, 2 * LARGE_UNITS] {
        let [few, many] = [20, 200].map(|count| {
            let others = [(crowd, Some(&death[..])), WALL].repeat(count);
            let fit = [(LARGE_UNITS + 200, Some(&death[..])), WALL];
            let mut rig = Rig::laid_out(1, &[&fit[..], &others].concat());
            rig.reads(|rig| assert_eq!(rig.place_for_queue(LARGE_UNITS + 1, &[]), Some(0)))
        });
        assert_eq!(few, many);
    }
    let [few, many] = [2, 20].map(|doublings| {
        let pieces = (1..=doublings).flat_map(|up| [(LARGE_UNITS << up, Some(&death[..])), WALL]);
        let mut rig = Rig::laid_out(1, &pieces.collect::<Vec<_>>());
        rig.reads(|rig| assert_eq!(rig.place_for_queue(LARGE_UNITS, &[]), Some(0)))
    });
    assert_eq!(few, many);
}

#[test]
fn neighbours_that_wait_for_two_timelines_merge_only_if_they_agree_on_both() {
    let deaths = [[at(0, 1), at(1, 1)], [at(0, 1), at(1, 2)], [at(0, 2), at(1, 2)]];
    let pieces = [(1, 0), (2, 0), (4, 1), (8, 2)].map(|(size, at)| (size, Some(&deaths[at][..])));
    let ranges = Rig::laid_out(0, &pieces).ranges;
    let sizes = ranges.ring().into_iter().take(3).map(|at| ranges.size(at) / UNIT);
    assert_eq!(sizes.collect::<Vec<_>>(), [3, 4, 8]);
}

#[test]
fn the_smallest_idle_ranges_go_back_first_inside_an_extent_or_not() {
    let (one, two) = ([at(0, 1)], [at(0, 2)]);
    let pieces = [idle(16), WALL, (1, Some(&one[..])), idle(8), (1, Some(&two)), WALL, idle(4)];
    let rig = Rig::laid_out(1, &pieces);
    let sizes = rig.ranges.idle_pages(UNIT, &(0..0)).map(|span| span.size / UNIT);
    assert_eq!(sizes.collect::<Vec<_>>(), [4, 8, 16]);
}

#[test]
fn only_the_whole_pages_of_runs_within_reach_can_move() {
    let (one, two) = ([at(0, 1)], [at(0, 2)]);
    // Pages are of four. The runs are 1..11, 12..21 and 22..32.
    let pieces =
        [WALL, idle(5), (5, Some(&one[..])), WALL, idle(9), WALL, (10, Some(&two[..])), WALL];
    let rig = Rig::laid_out(0, &pieces);
    let movable = [0, 1, 2].map(|epoch| {
        let known = at(0, epoch).into();
        rig.ranges.movable(4 * UNIT, &Reach::new(&known, &*rig.progress)) / UNIT
    });
    assert_eq!(movable, [8, 12, 20]);
}
