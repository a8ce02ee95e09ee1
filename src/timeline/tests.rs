//! Slots and their table, where no public call shows the difference.

use std::sync::Arc;

use super::{Frontier, Kind, Progress, Slot, Table, Timeline};
use crate::sync::shim::Ordering::Relaxed;
use crate::{Deadline, Error, Notification, Os, Semaphore, Timepoint};

fn is_signalled_by(watcher: &Notification<Os>, change: impl FnOnce()) -> bool {
    let token = watcher.begin_observe();
    change();
    watcher.wait_for_token(token, Deadline::NOW)
}

#[test]
fn each_watcher_is_signalled_once_at_its_earliest_epoch() {
    let (slot, [early, late]) = (Slot::default(), [(); 2].map(|()| Arc::new(Notification::new())));
    [(3, &early), (1, &early), (2, &late)].into_iter().for_each(|(at, who)| slot.watch(at, who));
    assert!(!is_signalled_by(&late, || assert!(is_signalled_by(&early, || slot.advance(1)))));
    assert!(!is_signalled_by(&early, || assert!(is_signalled_by(&late, || slot.advance(3)))));
}

#[test]
fn a_late_failure_of_a_completed_epoch_changes_nothing() {
    let slot = Slot::default();
    slot.advance(2);
    slot.fail(2, Error::invalid("late"));
    assert!(slot.check().is_ok());
}

#[test]
fn a_point_is_gated_beyond_what_a_stream_may_wait_for() {
    let (timeline, slot) = Table::claim(Kind::Queue).unwrap();
    slot.waitable.store(5, Relaxed);
    assert_eq!([4, 5, 6].map(|epoch| Table.waitable(timeline) < epoch), [false, false, true]);
    assert_eq!(<[super::Completed; 8]>::default().waitable(Timeline(0)), u64::MAX);
}

#[test]
fn a_point_on_a_semaphore_leads_back_to_its_timepoint() {
    let semaphore = Semaphore::new(3).unwrap();
    assert_eq!(Timepoint::of(semaphore.at(7).point()).map(|it| it.value()), Some(7));
    let point = semaphore.at(9).point();
    assert_eq!(semaphore.at_point(point).map(|it| it.value()), Some(9));
    assert!(Semaphore::new(3).unwrap().at_point(point).is_none());
}

#[test]
fn a_frontier_of_one_point_shows_it_however_it_was_made() {
    let (point, other) = (Timeline(1).at(2), Timeline(2).at(1));
    assert_eq!(
        [Frontier::from(point).only(), Frontier::from_iter([point]).only()],
        [Some(point); 2]
    );
    assert_eq!([Frontier::new().only(), Frontier::from_iter([point, other]).only()], [None; 2]);
}

#[test]
fn no_value_of_a_semaphore_has_the_epoch_that_means_any() {
    assert!(Semaphore::new(0).unwrap().at(u64::MAX).point().epoch() < u64::MAX);
}

#[test]
fn a_timeline_that_is_not_known_has_failed_but_the_absence_of_one_has_not() {
    let progress = <[super::Completed; 8]>::default();
    for (timeline, failed) in [(Timeline(7), false), (Timeline(8), true), (Timeline::NONE, false)] {
        assert_eq!((progress.has_failed(timeline), progress.state(timeline).0), (failed, failed));
    }
}

#[test]
fn a_frontier_of_two_points_is_in_order_whichever_comes_first() {
    let (low, high) = (Timeline(1).at(9), Timeline(2).at(1));
    for two in [Frontier::two(low, high), Frontier::two(high, low)] {
        assert_eq!(two.points(), [low, high]);
    }
}

#[test]
fn a_copy_of_a_wide_frontier_reuses_its_room() {
    let wide = |epoch| (0..5).map(|id| Timeline(id).at(epoch)).collect::<Frontier>();
    let mut copy = wide(1);
    let room = copy.points().as_ptr();
    copy.copy_from(&wide(2));
    assert_eq!((copy.points().as_ptr(), &copy), (room, &wide(2)));
}

#[test]
fn a_queues_frontier_signals_each_of_its_watchers_once_as_it_grows() {
    let (known, watchers) =
        (super::Known::default(), [(); 2].map(|()| Arc::new(Notification::new())));
    [0, 1, 0, 0].into_iter().for_each(|at| drop(known.watch(&watchers[at])));
    assert_eq!(watchers.each_ref().map(Arc::weak_count), [1, 1]);
    let grow = || known.grow(|_| {});
    assert!(is_signalled_by(&watchers[0], || assert!(is_signalled_by(&watchers[1], grow))));
}
