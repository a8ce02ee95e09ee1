//! The table of pages, with no driver. A page is of 10 bytes.

use super::table::{Busy, Pages};
use crate::timeline::{Frontier, Kind, Point, Reach, Slot, Table};

/// The first epoch of a new timeline, and its slot.
fn under_way() -> (Point, &'static Slot) {
    let (timeline, slot) = Table::claim(Kind::Queue).unwrap();
    (timeline.at(slot.completed.epoch() + 1), slot)
}

const ANYONE: &Frontier = &Frontier::new();

fn reach(known: &Frontier) -> Reach<'_, Table> {
    Reach::new(known, &Table)
}

#[test]
fn a_way_joins_neighbouring_holes_and_is_blocked_by_what_is_out_of_reach_or_retired() {
    let (mut pages, death) = (Pages::new(10), Frontier::from(under_way().0));
    pages.free(20..30, ANYONE);
    pages.free(40..50, &death);
    let way = |pages: &Pages, known| {
        let way = pages.way(0..60, &reach(known)).unwrap();
        (way.holes, way.missing, way.is_blocked)
    };
    let holes = vec![0..20, 30..40, 50..60];
    assert_eq!(way(&pages, &death), (holes.clone(), 40, false));
    assert_eq!(way(&pages, ANYONE), (holes.clone(), 40, true));
    pages.set(40, Some(Busy::Retired(death.clone())));
    assert_eq!(way(&pages, &death), (holes, 50, true));
}

#[test]
fn a_window_is_claimed_only_if_all_of_it_is_there_and_within_reach() {
    let (mut pages, death) = (Pages::new(10), Frontier::from(under_way().0));
    pages.free(0..10, ANYONE);
    pages.free(10..20, &death);
    assert_eq!((pages.totals().idle, pages.totals().pending), (10, 10));
    assert!(pages.claim(0..30, &reach(&death)).is_none());
    assert!(pages.claim(0..20, &reach(ANYONE)).is_none());
    assert_eq!(pages.claim(0..20, &reach(&death)).map(|claim| claim.birth), Some(death));
    let totals = pages.totals();
    assert_eq!([totals.handed_out, totals.reserved, totals.idle + totals.pending], [1, 20, 0]);
}

#[test]
fn a_page_whose_work_has_completed_is_idle_and_no_longer_pending() {
    let (mut pages, (point, slot)) = (Pages::new(10), under_way());
    pages.free(0..10, &point.into());
    slot.advance(point.epoch());
    pages.harvest();
    assert_eq!((pages.totals().idle, pages.totals().pending), (10, 0));
}

#[test]
fn pages_move_only_from_within_reach_and_outside_the_window_and_orphans_go_first() {
    let (mut pages, deaths) = (Pages::new(10), [(); 2].map(|()| Frontier::from(under_way().0)));
    let (gone, _kept) = (pages.own(0, 100), pages.own(100, 100));
    pages.release(gone, ANYONE);
    for start in [0, 100] {
        pages.free(start..start + 10, ANYONE);
        pages.free(start + 10..start + 30, &deaths[0]);
        pages.free(start + 30..start + 40, &deaths[1]);
    }
    let movable = pages.movable(&reach(&deaths[0]), &(120..140));
    assert_eq!(Vec::from_iter(movable.into_iter().map(|it| it.0)), [0, 100, 20, 10, 110]);
}

#[test]
fn a_new_buffer_gets_the_vacant_range_with_the_most_pages() {
    let (mut pages, death) = (Pages::new(10), Frontier::from(under_way().0));
    [pages.own(0, 100), pages.own(100, 100)].into_iter().for_each(|it| pages.release(it, ANYONE));
    pages.free(0..30, ANYONE);
    pages.free(100..110, ANYONE);
    pages.free(110..120, &death);
    assert_eq!(pages.vacancy(100, &reach(&death)), Some(0));
}

#[test]
fn a_retired_place_is_waited_for_only_until_its_work_ends_and_a_page_until_it_is_filed() {
    let (mut pages, [(page, _), (place, _)]) = (Pages::new(10), [under_way(), under_way()]);
    pages.free(0..20, &page.into());
    pages.set(20, Some(Busy::Retired(place.into())));
    let bytes = |point: Point| pages.pending().find(|it| it.next == point).map(|it| it.bytes);
    assert_eq!([page, place].map(bytes), [Some(20), Some(0)]);
    [page, place]
        .into_iter()
        .for_each(|it| Table::slot(it.timeline()).unwrap().advance(it.epoch()));
    assert_eq!([page, place].map(bytes), [Some(20), None]);
}
