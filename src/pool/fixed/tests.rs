//! The fixed pool from the inside: its shelves, its steady path, and how little a search looks at.

use std::cell::Cell;
use std::ptr;

use super::block::Key;
use super::shelves::{SHELVES, Shelves, first_probe};
use super::{Block, Fixed, Points};
use crate::range::Work;
use crate::timeline::{Completed, Frontier, Progress, Timeline};
use crate::{Deadline, Notification, Os};

/// Every timeline is under way.
#[derive(Default)]
struct Busy(Completed);

impl Progress for Busy {
    fn of(&self, _timeline: Timeline) -> Option<&Completed> {
        Some(&self.0)
    }
}

/// Block `n` is released at the timeline and epoch that `death` gives it, in order.
fn released(count: u32, death: impl Fn(u32) -> (u32, u64)) -> Fixed<Vec<Block<Points>>> {
    let pool = Fixed::new(Vec::from_iter((0..count).map(|_| Block::default())));
    for (index, (timeline, epoch)) in (0..count).map(death).enumerate() {
        // SAFETY: a new pool's blocks are its caller's.
        unsafe { pool.release_at(index as u32, Timeline(timeline).at(epoch)) };
    }
    pool
}

#[test]
fn each_key_has_a_shelf_of_its_own_until_the_table_is_full() {
    let shelves = Box::new(Shelves::new(None));
    // These all start their search at one place.
    let key = |number: usize| Key::new(Timeline((5 + number * SHELVES) as u32), Timeline::NONE);
    for key in (0..SHELVES).map(key) {
        assert!(shelves.find(key).is_none());
        let home = shelves.home(key);
        assert!(home.key() == key && ptr::eq(home, shelves.home(key)));
        assert!(shelves.find(key).is_some_and(|found| ptr::eq(found, home)));
        assert!(shelves.all().any(|shelf| ptr::eq(shelf, home)));
    }
    assert_eq!((shelves.home(key(SHELVES)).key(), shelves.all().count()), (Key::IDLE, SHELVES + 2));
    assert!(shelves.find(key(SHELVES)).is_none());
}

#[test]
fn the_first_timelines_do_not_collide() {
    let places = (0..SHELVES as u32).map(|id| first_probe(Key::new(Timeline(id), Timeline::NONE)));
    assert_eq!(places.collect::<std::collections::BTreeSet<_>>().len(), SHELVES);
}

#[test]
fn the_steady_path_takes_the_last_release_if_the_requester_has_reached_it() {
    let (pool, at) = (released(3, |_| (1, 5)), |timeline, epoch| Timeline(timeline).at(epoch));
    assert_eq!([pool.take_own(at(1, 4)), pool.take_own(at(2, 5))], [None; 2]);
    assert_eq!(pool.take_own(at(1, 5)), Some((2, at(1, 5))));
    assert_eq!(pool.take_known(&at(1, 9).into(), &Busy::default()), Some((1, at(1, 5))));
    assert_eq!(
        pool.take_known(&Frontier::from_iter([at(0, 1), at(1, 5)]), &Busy::default()),
        Some((0, at(1, 5)))
    );
}

#[test]
fn a_stack_that_is_out_of_reach_is_ruled_out_from_its_top() {
    let (pool, looks) = (released(1000, |block| (0, 10 + u64::from(block))), Cell::new(0));
    let reach = |_| (looks.set(looks.get() + 1), 9).1;
    assert!(pool.take(1, &reach, &Notification::<Os>::new()).is_none());
    assert_eq!(pool.count(&reach, 2), 0);
    assert!(looks.get() < 10, "{looks:?}");
    let mut pending = Vec::new();
    pool.pending(&Busy::default(), false, |each| pending.push(each.next));
    assert_eq!(pending, [Timeline(0).at(10)]);
}

#[test]
fn a_request_for_more_blocks_than_there_are_moves_none() {
    let (pool, notification) = (released(2, |_| (0, 1)), Notification::<Os>::new());
    let token = notification.begin_observe();
    assert!(pool.take(3, &|_| 1, &notification).is_none());
    assert!(!notification.wait_for_token(token, Deadline::NOW));
}

#[test]
fn blocks_that_find_the_table_full_are_still_waited_for_and_found() {
    let count = SHELVES as u32 + 3;
    let (pool, mut pending) = (released(count, |block| (block, 1)), Frontier::new());
    pool.pending(&Busy::default(), false, |each| pending.insert(each.next));
    assert_eq!(pending.points().len(), count as usize);
    let reach = |timeline: Timeline| u64::from(timeline.0 == count - 2);
    let mut taken = pool.take(1, &reach, &Notification::<Os>::new()).unwrap();
    assert_eq!(pool.hand_out(&mut taken, &Busy::default()).unwrap().index, count - 2);
}

/// The block that a capped search gets at epoch 5, if `meanwhile` runs just after it has read a top.
fn capped_against(pool: &Fixed<Vec<Block<Points>>>, meanwhile: impl FnOnce()) -> Option<u32> {
    let meanwhile = Cell::new(Some(meanwhile));
    let reach = |_| (meanwhile.take().map(|run| run()), 5).1;
    let taken = pool.take_capped(&reach, None, Work(2), &Notification::<Os>::new());
    Some(pool.hand_out(&mut taken.unwrap()?, &Busy::default())?.index)
}

#[test]
fn a_capped_search_that_loses_the_top_block_takes_the_next() {
    let (pool, death) = (released(2, |_| (0, 5)), Timeline(0).at(5));
    let rival = || assert_eq!(pool.take_own(death), Some((1, death)));
    assert_eq!(capped_against(&pool, rival), Some(0));
}

#[test]
fn a_capped_search_looks_again_if_a_release_covers_a_top_that_is_out_of_reach() {
    let (pool, early) = (released(2, |_| (0, 9)), Timeline(0).at(5));
    let (held, _) = pool.take_own(Timeline(0).at(9)).unwrap();
    assert_eq!(capped_against(&pool, || {}), None);
    // SAFETY: the block was taken above.
    assert_eq!(capped_against(&pool, || unsafe { pool.release_at(held, early) }), Some(held));
}

#[test]
fn only_shelves_of_two_timelines_hide_a_third_and_only_once_a_block_has_had_one() {
    let pool = Fixed::new(Vec::from_iter((0..3).map(|_| Block::<Points>::default())));
    let hiding = [1, 2, 3].map(|width| {
        let death = (0..width).map(|id| Timeline(id).at(1)).collect();
        // SAFETY: a new pool's blocks are its caller's.
        unsafe { pool.release(width - 1, death) };
        Vec::from_iter(pool.shelves.waiting().filter(|it| pool.may_hide(it)).map(|it| it.key()))
    });
    // The last is the shelf for keys that found the table full.
    assert_eq!(hiding, [vec![], vec![], vec![Key::new(Timeline(0), Timeline(1)), Key::IDLE]]);
}

#[test]
fn a_block_whose_watched_points_complete_after_a_sift_brings_another_try() {
    let (pool, progress) = (Fixed::new(vec![Block::<Points>::default()]), Busy::default());
    let death = [Timeline(0).at(1), Timeline(1).at(1), Timeline(2).at(2)];
    // SAFETY: a new pool's blocks are its caller's.
    unsafe { pool.release(0, Frontier::from_iter(death)) };
    let to_arm = |sifts| {
        let mut points = Vec::new();
        pool.pending(&progress, sifts, |each| points.push(each.next));
        points
    };
    progress.0.advance(1);
    assert_eq!((to_arm(true), to_arm(false)), (vec![death[0]], vec![]));
    pool.sift(&progress, &Notification::<Os>::new());
    assert_eq!(to_arm(true), [death[2]]);
}
