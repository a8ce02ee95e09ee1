//! The kernel where its counters wrap and its tables end, which no public call reaches in time.

use std::time::Duration;

use super::shim::AtomicU32;
use super::shim::Ordering::Relaxed;
use super::{Deadline, Inbox, Notification, Os, Platform, Published, Segments, TaggedStack, pin};

const TAGS: u64 = 1 << 40;

#[test]
fn a_stale_top_is_refused_while_the_tag_wraps() {
    let links: [AtomicU32; 2] = Default::default();
    for start in [0, (1 << 8) - 2, (1 << 32) - 2, TAGS - 2] {
        let list = TaggedStack::with_tag(start);
        (0..2).for_each(|index| list.push(index, &links[index as usize], |_| {}));
        let mut stale = Vec::new();
        for _ in 0..4 {
            let top = list.top();
            assert!(top.index() == Some(1) && list.try_pop(top, &links[1]));
            assert_eq!(list.top().index(), Some(0));
            list.push(1, &links[1], |below| assert_eq!(below, Some(0)));
            stale.push(top);
            assert!(stale.iter().all(|&top| !list.try_pop(top, &links[1])));
        }
    }
}

#[test]
fn the_tag_has_forty_bits() {
    let same = |bit: u32| TaggedStack::with_tag(1 << bit).top() == TaggedStack::default().top();
    assert_eq!((0..64).find(|&bit| same(bit)), Some(TAGS.ilog2()));
}

#[test]
fn the_highest_index_is_not_the_end_of_the_list() {
    let (list, link) = (TaggedStack::with_tag(TAGS - 1), AtomicU32::default());
    list.push(TaggedStack::CAPACITY - 1, &link, |below| assert_eq!(below, None));
    assert_eq!(list.top().index(), Some(TaggedStack::CAPACITY - 1));
    assert!(list.try_pop(list.top(), &link) && list.top().index().is_none());
}

#[test]
fn a_token_sees_a_signal_while_the_count_wraps() {
    let notification = Notification::<Os>::starting_at(u32::MAX - 1);
    for _ in 0..4 {
        let early = notification.begin_observe();
        notification.signal();
        assert!(notification.wait_for_token(early, Deadline::NOW));
        assert!(!notification.wait_for_token(notification.begin_observe(), Deadline::NOW));
    }
    assert!(!notification.is_observed());
}

#[test]
fn each_index_of_a_growing_array_has_an_element_of_its_own() {
    let array = Segments::<AtomicU32>::default();
    let indices = || (0..1100).chain([(1 << 16) - 1, 1 << 16, (1 << 20) + 5]);
    assert!(indices().all(|index| array.get(index).is_none()) && array.get(u32::MAX).is_none());
    indices().for_each(|index| array.get_or_grow(index).store(index, Relaxed));
    assert!(indices().all(|index| array.get(index).map(|it| it.load(Relaxed)) == Some(index)));
    // It grows by a thirty-second of what it has, at most.
    assert!(array.get(1100 + 1100 / 32).is_none());
}

#[test]
fn an_inbox_is_empty_once_its_chain_has_been_taken() {
    let (inbox, link) = (Inbox::default(), AtomicU32::default());
    inbox.push(4, &link);
    assert!(!inbox.is_empty() && inbox.take() == 4 && inbox.is_empty());
}

#[test]
fn a_published_value_goes_with_its_holder() {
    let (published, value) = (Published::default(), std::sync::Arc::new(()));
    published.set(value.clone(), &pin());
    drop(published);
    assert_eq!(std::sync::Arc::strong_count(&value), 1);
}

#[test]
fn a_wait_with_a_deadline_sleeps_and_does_not_spin() {
    let (word, mut returns) = (AtomicU32::default(), 0);
    let deadline = Deadline::after(Duration::from_millis(20));
    while !deadline.has_passed::<Os>() {
        Os::wait(&word, 0, deadline);
        returns += 1;
    }
    // Where there is no timed futex, it returns each millisecond.
    assert!(returns <= 25, "{returns}");
}

#[test]
fn the_top_counts_pops_and_not_pushes() {
    let (list, link) = (TaggedStack::default(), AtomicU32::default());
    for pops in 0..3 {
        list.push(7, &link, |_| {});
        assert_eq!(list.top().pops(), pops);
        assert!(list.try_pop(list.top(), &link));
    }
}

#[test]
fn visits_have_ended_when_each_has_left_whatever_the_flags() {
    let (visits, [flag, other]) = (super::Visits::new(), super::Visits::FLAGS);
    assert_eq!((visits.enter(), flag < other), (0, true));
    visits.raise(flag);
    assert_eq!((visits.enter(), visits.state()), (flag + 1, flag + 2));
    assert_eq!([(); 2].map(|()| (visits.leave(), visits.have_ended()).1), [false, true]);
    #[cfg(unix)]
    {
        visits.enter();
        visits.reset_to(other);
        assert_eq!((visits.state(), visits.have_ended()), (other, true));
    }
}
