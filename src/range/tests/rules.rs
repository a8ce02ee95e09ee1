//! One rule of placement or of searching in each test. Sizes and places are in units.

use super::super::node::{NIL, RING, State};
use super::super::{Cursor, LARGEST, Node, Search, Want, Work};
use super::rig::{BASE, Rig, UNIT, WALL, at, idle, units};
use crate::timeline::{Frontier, Point, Reach, Timeline};

fn capped(rig: &mut Rig, want: Want, known: &[Point], from: Option<Cursor>) -> Search {
    let known: Frontier = known.iter().copied().collect();
    rig.ranges.take(want, &Reach::new(&known, &*rig.progress), from, &mut Work(4))
}

/// `decoys` lone ranges of 3, and then a run of `length` ranges of 1, each at its own epoch.
fn with_a_run(decoys: usize, length: u64) -> Rig {
    let deaths: Vec<_> = (1..=length).map(|epoch| [at(0, epoch)]).collect();
    let decoys = [(3, Some(&deaths[0][..])), WALL].repeat(decoys);
    Rig::laid_out(0, &[decoys, deaths.iter().map(|death| (1, Some(&death[..]))).collect()].concat())
}

#[test]
fn a_run_is_found_however_long_it_is_and_however_small_its_pieces() {
    assert_eq!(with_a_run(0, 100).place(100, &[at(0, 100)]), Some(0));
    assert_eq!(with_a_run(40, 4).place(4, &[at(0, 4)]), Some(160));
    assert_eq!(with_a_run(0, 100).place(100, &[at(0, 99)]), None);
}

#[test]
fn a_capped_search_pauses_when_its_steps_run_out() {
    let (mut rig, known) = (with_a_run(0, 100), [at(0, 100)]);
    assert!(matches!(capped(&mut rig, units(100), &known, Some(Cursor::START)), Search::Paused(_)));
    rig.complete(at(0, 100));
    assert!(matches!(capped(&mut rig, units(100), &[], None), Search::Paused(_)));
    assert_eq!(Cursor::after_steps(7).steps(), 7);
}

#[test]
fn a_cursor_whose_node_has_changed_starts_again() {
    let mut rig = Rig::laid_out(0, &[WALL, WALL]);
    let [first, second, _] = rig.ranges.ring()[..] else { panic!() };
    let cursor = rig.ranges.cursor(second, 0);
    assert_eq!(rig.ranges.resume(cursor), second);
    rig.ranges.node_mut(second).start += 1;
    assert_eq!(rig.ranges.resume(cursor), RING);
    rig.ranges.node_mut(second).start -= 1;
    [first, second].into_iter().for_each(|index| rig.release(index, &[]));
    let gone = [second, NIL].map(|index| rig.ranges.cursor(index, 0));
    assert_eq!(gone.map(|cursor| rig.ranges.resume(cursor)), [RING; 2]);
    let larger = Rig::laid_out(0, &[WALL; 20]).ranges;
    assert_eq!(rig.ranges.resume(larger.cursor(larger.ring()[19], 0)), RING);
}

#[test]
fn a_glance_finds_the_range_that_fits_at_any_alignment() {
    let mut rig = Rig::laid_out(0, &[WALL, idle(2), (2, None), idle(5), WALL]);
    let found = capped(&mut rig, Want { alignment: 4 * UNIT, ..units(2) }, &[], None);
    assert!(matches!(found, Search::Found(claim) if claim.address == BASE + 8 * UNIT));
}

#[test]
fn neighbours_merge_on_release_only_if_their_frontiers_are_equal() {
    let (one, two) = ([at(0, 1)], [at(0, 2)]);
    for queues in [0, 1] {
        let pieces = [idle(8), (1, Some(&one[..])), (2, Some(&one)), (4, Some(&two))];
        let ranges = Rig::laid_out(queues, &pieces).ranges;
        let sizes = ranges.ring().into_iter().take(3).map(|at| ranges.size(at) / UNIT);
        assert_eq!(sizes.collect::<Vec<_>>(), [8, 3, 4]);
    }
}

#[test]
fn idle_memory_in_a_queues_extent_is_still_anybodys() {
    let mut rig = Rig::laid_out(1, &[(1, Some(&[at(0, 1)])), idle(8), (1, Some(&[at(0, 2)]))]);
    assert_eq!([rig.place(9, &[]), rig.place(8, &[])], [None, Some(1)]);
}

#[test]
fn a_search_takes_no_time_for_what_is_out_of_reach() {
    for death in [&[at(1, 1)][..], &[at(0, 1), at(1, 1)]] {
        let [few, many] = [20, 2000].map(|count| {
            let mut rig = Rig::laid_out(2, &[(1, Some(death)), WALL].repeat(count));
            // The first may find them watched on the requester's own timeline.
            assert_eq!(rig.place_for_queue(1, &[]), None);
            rig.reads(|rig| assert_eq!(rig.place_for_queue(1, &[]), None))
        });
        assert_eq!(few, many);
    }
}

#[test]
fn a_queue_that_is_alone_is_refused_without_a_walk_of_its_fragments() {
    let [few, many] = [20, 2000].map(|count| {
        let mut rig = Rig::laid_out(1, &[(1, Some(&[at(0, 1)][..])), WALL].repeat(count));
        rig.reads(|rig| assert_eq!(rig.place_for_queue(2, &[]), None))
    });
    assert_eq!(few, many);
}

#[test]
fn a_failure_quarantines_a_range_that_another_timeline_watches() {
    let mut rig = Rig::laid_out(0, &[(1, Some(&[at(0, 1), at(1, 1), at(2, 1)])), idle(2)]);
    rig.progress[2].fail();
    rig.ranges.harvest(&*rig.progress);
    assert_eq!((rig.ranges.quarantined(), rig.ranges.free()), (UNIT, 2 * UNIT));
}

#[test]
fn a_release_that_finds_no_node_for_a_watch_is_quarantined() {
    let mut rig = Rig::laid_out(0, &[WALL, WALL]);
    rig.run_out_of_nodes();
    rig.release(rig.ranges.ring()[0], &[at(0, 1)]);
    assert_eq!((rig.ranges.quarantined(), rig.ranges.free()), (UNIT, 0));
    rig.ranges.check(&*rig.progress);
}

#[test]
fn a_slab_that_finds_no_nodes_is_refused() {
    let mut rig = Rig::new(4, 0);
    rig.run_out_of_nodes();
    assert_eq!((rig.ranges.add_slab(2 * BASE, UNIT, true), rig.ranges.free()), (None, 4 * UNIT));
    rig.ranges.check(&*rig.progress);
}

#[test]
fn a_resident_that_waited_for_a_timeline_which_then_failed_gets_none_of_its_memory() {
    for (fails, address) in [(false, Some(BASE)), (true, None)] {
        let mut rig = Rig::laid_out(1, &[(1, Some(&[at(1, 1)])), WALL]);
        // The search makes queue 0 the resident.
        assert_eq!(rig.place_for_queue(1, &[]), None);
        if fails {
            rig.progress[1].fail();
        }
        let known = at(1, 1).into();
        let reach = Reach::new(&known, &*rig.progress).of_queue(Timeline(0));
        assert_eq!(rig.ranges.take_ordered(UNIT, 1, &reach).map(|it| it.1), address);
        assert_eq!(rig.ranges.quarantined(), if fails { UNIT } else { 0 });
        rig.ranges.check(&*rig.progress);
    }
}

#[test]
fn a_request_with_an_older_frontier_gets_only_the_part_of_its_extent_that_it_covers() {
    let mut rig = Rig::laid_out(1, &[(1, Some(&[at(1, 1)])), (1, Some(&[at(0, 1)])), WALL]);
    // The search adopts both, as one extent.
    assert_eq!(rig.place_for_queue(3, &[at(1, 1)]), None);
    assert_eq!(rig.ranges.extent_size(rig.ranges.ring()[0]), 2 * UNIT);
    assert_eq!(rig.place_for_queue(2, &[]), None);
    rig.ranges.check(&*rig.progress);
    assert_eq!(rig.place_for_queue(1, &[]), Some(1));
}

#[test]
fn a_slab_that_has_gone_leaves_no_node() {
    let mut rig = Rig::new(4, 0);
    let span = rig.ranges.idle_slabs(0).next().unwrap();
    let node = rig.ranges.withdraw(span).unwrap();
    rig.ranges.remove_slab(node);
    assert_eq!(rig.ranges.ring(), []);
}

#[test]
fn a_large_request_gets_the_best_fit_of_its_queues_extents() {
    let death = [at(0, 1)];
    for sizes in [&[4100, 4097, 5000][..], &[4100, 4097, 5000, 5001], &[4100, 4101]] {
        let pieces = sizes.iter().flat_map(|&size| [(size, Some(&death[..])), WALL]);
        let mut rig = Rig::laid_out(1, &pieces.collect::<Vec<_>>());
        assert_eq!(rig.place_for_queue(4099, &[]), Some(0), "{sizes:?}");
    }
}

#[test]
fn the_bins_hold_the_largest_range() {
    let mut rig = Rig::laid_out(1, &[(LARGEST / UNIT, Some(&[at(0, 1)]))]);
    rig.ranges.check(&*rig.progress);
    assert_eq!(rig.place(LARGEST / UNIT, &[at(0, 1)]), Some(0));
}

#[test]
fn only_a_live_range_is_older_and_never_than_an_edge() {
    let born = |state, epoch| Node { state, epoch, ..Node::BLANK };
    let others =
        [born(State::Live, 4), born(State::Idle, 0), born(State::Live, 3), born(State::Edge, 0)];
    assert_eq!(
        others.map(|other| born(State::Live, 3).is_older(&other)),
        [true, true, false, false]
    );
}
