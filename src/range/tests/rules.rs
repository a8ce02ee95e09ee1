//! One rule of placement or of searching in each test. Sizes and places are in units.

use super::super::node::{EDGE, IDLE, LIVE, NIL, RING};
use super::super::tree::Seek;
use super::super::{Cursor, LARGEST, Node, Search, Want, Work};
use super::rig::{BASE, Rig, UNIT, at, units};
use crate::timeline::Point;

type Piece<'a> = (u64, Option<&'a [Point]>);

const WALL: Piece<'_> = (1, None);

fn idle(size: u64) -> Piece<'static> {
    (size, Some(&[]))
}

fn found_at(search: Search) -> Option<u64> {
    let Search::Found(claim) = search else { return None };
    Some((claim.address - BASE) / UNIT)
}

/// `decoys` lone ranges of 3, and then a run of `length` ranges of 1, each at its own epoch.
fn with_a_run(decoys: usize, length: u64) -> Rig {
    let deaths: Vec<_> = (1..=length).map(|epoch| [at(0, epoch)]).collect();
    let decoys = [(3, Some(&deaths[0][..])), WALL].repeat(decoys);
    Rig::laid_out(0, &[decoys, deaths.iter().map(|death| (1, Some(&death[..]))).collect()].concat())
}

#[test]
fn a_run_is_found_however_long_it_is_and_however_small_its_pieces() {
    assert_eq!(with_a_run(0, 100).place(100, &[at(0, 100)]), 0);
    assert_eq!(with_a_run(40, 4).place(4, &[at(0, 4)]), 160);
    // No list has more nodes than a quick look visits, but the run has.
    let deaths: Vec<_> = (0..90).map(|piece| [at(piece % 3, 1)]).collect();
    let mut rig = Rig::laid_out(0, &Vec::from_iter(deaths.iter().map(|it| (1, Some(&it[..])))));
    assert_eq!(rig.place(90, &[at(0, 1), at(1, 1), at(2, 1)]), 0);
}

#[test]
fn a_capped_search_pauses_when_its_steps_run_out() {
    let (mut rig, known) = (with_a_run(0, 100), [at(0, 100)]);
    let paused = rig.search(units(100), &known, Some(Cursor::START), Work(4));
    assert!(matches!(paused, Search::Paused(_)));
    rig.complete(at(0, 100));
    assert!(matches!(rig.search(units(100), &[], None, Work(4)), Search::Paused(_)));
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
}

#[test]
fn a_quick_look_finds_the_range_that_fits_at_any_alignment() {
    let mut rig = Rig::laid_out(0, &[WALL, idle(2), (2, None), idle(5), WALL]);
    let want = Want { alignment: 4 * UNIT, ..units(2) };
    assert_eq!(found_at(rig.search(want, &[], None, Work(4))), Some(8));
}

#[test]
fn each_range_that_waits_for_a_third_timeline_costs_a_search_one_step() {
    let (three, known) = ([at(0, 1), at(1, 1), at(2, 1)], [at(0, 1), at(1, 1)]);
    let pieces = [[(1, Some(&three[..])), WALL].repeat(3), vec![(2, Some(&known[..]))]].concat();
    let with =
        |steps| found_at(Rig::laid_out(0, &pieces).search(units(1), &known, None, Work(steps)));
    assert_eq!([with(2), with(3)], [None, Some(6)]);
}

#[test]
fn neighbours_merge_on_release_only_if_their_frontiers_are_equal() {
    let (one, two) = ([at(0, 1)], [at(0, 2)]);
    let mut rig = Rig::laid_out(0, &[WALL, (1, Some(&one)), (2, Some(&one)), (4, Some(&two))]);
    let [_, merged, later, _] = rig.ranges.ring()[..] else { panic!() };
    let moves = rig.ranges.moves();
    assert_eq!(rig.ranges.fuse(merged, later, &rig.progress), merged);
    assert_eq!((rig.ranges.size(merged), rig.ranges.frontier(merged)), (7 * UNIT, two[0].into()));
    assert_ne!(rig.ranges.moves(), moves);
}

#[test]
fn a_slab_that_has_gone_leaves_no_node() {
    let mut rig = Rig::new(4, 0);
    let span = rig.ranges.idle(None, 0, &(0..0)).next().unwrap();
    let node = rig.ranges.withdraw(span).unwrap();
    rig.ranges.remove_slab(node);
    assert_eq!(rig.ranges.ring(), []);
}

#[test]
fn a_seek_keeps_to_its_bound_and_its_steps() {
    let rig = Rig::laid_out(0, &[idle(1), WALL, idle(2), WALL, (1, Some(&[at(0, 5)]))]);
    let below = rig.ranges.walk(IDLE, Seek::below(2 * UNIT, [0; 2]));
    assert_eq!(below.map(|index| rig.ranges.size(index)).collect::<Vec<_>>(), [UNIT]);
    let mut down = Seek::largest([0; 2]);
    down.pass((UNIT, 0));
    assert_eq!(down.from, (UNIT - 1, u64::MAX));

    let root = rig.ranges.list(IDLE + 1).root;
    let seek = |epoch, mut steps| {
        (rig.ranges.seek(root, &Seek::at_least(0, [epoch, 0]), &mut steps), steps)
    };
    assert_eq!([seek(4, Work(1)), seek(5, Work(0))], [(None, Work(1)), (None, Work(0))]);
    assert_eq!(seek(5, Work(1)), (Some(root), Work(0)));
}

#[test]
fn a_large_request_gets_the_best_fit_of_a_hot_list() {
    let death = [at(0, 1)];
    for sizes in [&[4100, 4097, 5000][..], &[4100, 4097, 5000, 5001], &[4100, 4101]] {
        let pieces = sizes.iter().flat_map(|&size| [(size, Some(&death[..])), WALL]);
        let mut rig = Rig::laid_out(1, &pieces.collect::<Vec<_>>());
        let taken = rig.ranges.take_hot(death[0].timeline(), 4099 * UNIT);
        assert_eq!(taken.map(|(_, address)| address), Some(BASE), "{sizes:?}");
    }
}

#[test]
fn a_hot_list_holds_the_largest_range() {
    let mut rig = Rig::laid_out(1, &[(LARGEST / UNIT, Some(&[at(0, 1)]))]);
    rig.ranges.check(&rig.progress);
    assert_eq!(rig.place(LARGEST / UNIT, &[at(0, 1)]), 0);
}

#[test]
fn taking_a_queues_memory_shows_a_use_for_it_and_for_no_other() {
    let mut rig = Rig::laid_out(2, &[(1, Some(&[at(0, 1)])), WALL, (1, Some(&[at(1, 1)]))]);
    assert_eq!(rig.place(1, &[at(0, 1)]), 0);
    assert_eq!([0, 1].map(|list| rig.ranges.hot(list).unwrap().wanted_at), [4, 0]);
}

#[test]
fn only_a_live_range_is_older_and_never_than_an_edge() {
    let born = |list, left| Node { list, left, ..Node::BLANK };
    let others = [born(LIVE, 4), born(IDLE, 0), born(LIVE, 3), born(EDGE, 0)];
    assert_eq!(others.map(|other| born(LIVE, 3).is_older(&other, 9)), [true, true, false, false]);
}

/// The piece that is cut for a request of 8,192, of which a lone one of `lone` units is the best node.
fn choice_beside(lone: u64, run: &[u64]) -> u64 {
    let deaths: Vec<_> = (1..=run.len() as u64).map(|epoch| [at(0, epoch)]).collect();
    let run = run.iter().zip(&deaths).map(|(&size, death)| (size, Some(&death[..])));
    Rig::laid_out(0, &[idle(lone), WALL].into_iter().chain(run).collect::<Vec<_>>())
        .place(8192, &[at(0, 99)])
}

#[test]
fn a_tighter_run_wins_if_one_of_its_pieces_is_an_eighth_of_the_request() {
    assert_eq!(choice_beside(20_000, &[1024; 8]), 20_001);
    assert_eq!(choice_beside(20_000, &[1023; 9]), 0);
}
