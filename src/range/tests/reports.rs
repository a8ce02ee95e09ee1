//! What the allocator says of its free memory, and how it files it. Sizes are in units.

use super::super::node::RING;
use super::super::{Store, Want, Work, preset_nodes};
use super::rig::{BASE, Rig, UNIT, WALL, at, idle, units};
use crate::timeline::{Frontier, Reach, Timeline};
use crate::tuning::{GLANCE, IDLE_QUEUES};

/// For each report: the timeline, its next and last epochs, and the bytes.
fn pending(rig: &Rig) -> Vec<(u32, u64, u64, u64)> {
    let mut all = Vec::new();
    rig.ranges.pending(&*rig.progress, |it| {
        all.push((it.next.timeline().0, it.next.epoch(), it.last, it.bytes));
    });
    all
}

#[test]
fn pending_bytes_are_counted_as_far_as_a_glance_goes() {
    for (count, bytes) in [(GLANCE, GLANCE as u64 * UNIT), (GLANCE + 1, u64::MAX)] {
        let rig = Rig::laid_out(0, &[(1, Some(&[at(0, 1)][..])), WALL].repeat(count));
        assert_eq!(pending(&rig), [(0, 1, 1, bytes)]);
    }
}

#[test]
fn a_second_timeline_is_reported_at_its_next_epoch_while_a_fragment_waits_for_it() {
    let deaths = [[at(0, 9), at(1, 2)], [at(0, 9), at(1, 5)]];
    let mut rig = Rig::laid_out(0, &[(1, Some(&deaths[0])), WALL, (1, Some(&deaths[1]))]);
    let first = (0, 9, 9, 2 * UNIT);
    assert_eq!(pending(&rig), [first, (1, 2, 5, u64::MAX)]);
    rig.complete(at(1, 3));
    assert_eq!(pending(&rig), [first, (1, 4, 5, u64::MAX)]);
    rig.complete(at(1, 5));
    assert_eq!(pending(&rig), [first]);

    rig = Rig::laid_out(0, &[(1, Some(&deaths[0]))]);
    assert_eq!(rig.place(1, &deaths[0]), Some(0));
    assert_eq!(pending(&rig), []);
}

#[test]
fn a_fragment_with_two_points_is_watched_where_it_keeps_the_list_in_order() {
    let pieces = [(1, Some(&[at(0, 5)][..])), WALL, (2, Some(&[at(0, 1), at(1, 1)]))];
    let rig = Rig::laid_out(0, &pieces);
    assert_eq!(rig.ranges.node(rig.ranges.ring()[2]).point(), at(1, 1));
}

#[test]
fn a_watch_with_nothing_on_it_stays_only_for_a_healthy_queue() {
    const { assert!(Timeline::OWN as usize <= IDLE_QUEUES) };
    let deaths = [0, 1, 2].map(|timeline| [at(timeline, 1)]);
    let pieces = deaths.iter().flat_map(|death| [(1, Some(&death[..])), WALL]);
    let mut rig = Rig::laid_out(2, &pieces.collect::<Vec<_>>());
    (0..3).for_each(|_| assert!(rig.place(1, deaths.as_flattened()).is_some()));
    rig.progress[1].fail();
    rig.ranges.harvest(&*rig.progress);
    let watched = rig.ranges.store.watches().iter().map(|watch| watch.timeline.0);
    assert_eq!(watched.collect::<Vec<_>>(), [0]);
}

#[test]
fn a_capped_search_finds_a_scalar_that_a_queue_has_cached() {
    let mut rig = Rig::new(1, 1);
    let claim = rig.take(units(1), &[]).unwrap();
    assert!(rig.ranges.watch_for(Timeline(0)).is_some_and(|watch| watch.cache.is_empty()));
    assert!(rig.ranges.release_own(claim.index, at(0, 1)));
    rig.complete(at(0, 1));
    rig.ranges.harvest_fronts(&*rig.progress, &mut Work(4));
    assert_eq!((rig.ranges.totals().idle, rig.ranges.handed_out()), (UNIT, 1));
    assert_eq!((rig.place(1, &[]), rig.ranges.handed_out()), (Some(0), 2));
}

#[test]
fn a_resident_takes_from_a_large_extent_without_a_search_until_it_waits() {
    const LARGE: u64 = crate::tuning::LARGE / UNIT;
    for by_age in [false, true] {
        let pieces = [(8 * LARGE, Some(&[at(0, 1)][..])), WALL, (1, Some(&[at(1, 1)]))];
        let mut rig = Rig::laid_out(2, &pieces);
        rig.ranges.by_age = by_age;
        rig.ranges.resident.replace(Timeline(0), 0);
        assert!(rig.ranges.stock(4));
        let taken = [0, 1].map(|waits| rig.ranges.take_own(Timeline(0), waits, LARGE * UNIT));
        assert_eq!(taken.map(|it| it.is_some()), [true, false], "by age: {by_age}");
    }
}

#[test]
fn room_beside_quarantine_is_the_pinned_end_of_a_gap_and_the_growth_next_to_it() {
    // Pages are of four, so the lost unit pins the three below it.
    let mut rig = Rig::laid_out(0, &[idle(19), (1, Some(&[at(0, 1)]))]);
    rig.progress[0].fail();
    rig.ranges.harvest(&*rig.progress);
    let room = |alignment: u64, growth: u64| {
        let want = Want { size: UNIT, alignment: alignment * UNIT };
        rig.ranges.room_beside_quarantine(want, Some(4 * UNIT), growth * UNIT) / UNIT
    };
    assert_eq!([room(1, 0), room(1, 4), room(1, 16), room(8, 4)], [3, 7, 19, 4]);
}

#[test]
fn a_glance_for_a_queue_can_be_told_to_hold_nothing() {
    let (known, progress) = (Frontier::new(), Rig::new(1, 0).progress);
    let reach = Reach::new(&known, &*progress).of_queue(Timeline(0));
    let holders = [reach, reach.holding_nothing(), reach.waiting()].map(|it| it.ordered_queue());
    assert_eq!(holders, [Some(Timeline(0)), None, None]);
}

#[test]
fn the_ring_of_a_preset_heap_reads_the_same_in_both_directions() {
    let nodes = preset_nodes(BASE, UNIT);
    let mut index = RING;
    for _ in 0..3 {
        let next = nodes[index as usize].next;
        assert_eq!(nodes[next as usize].prev, index);
        index = next;
    }
    assert_eq!(index, RING);
}
