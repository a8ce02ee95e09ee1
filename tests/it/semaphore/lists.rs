//! Lists of timepoints.

use fencepool::Timepoints;

use super::*;

fn all_at(semaphores: &[Semaphore], value: u64) -> Timepoints {
    semaphores.iter().map(|semaphore| semaphore.at(value)).collect()
}

fn values(list: &Timepoints) -> Vec<u64> {
    list.iter().map(Timepoint::value).collect()
}

#[test]
fn removal_moves_the_last_entry_and_leaves_a_clone_alone() {
    let ([semaphore], mut list) = (semaphores(), Timepoints::new());
    (1..=4).for_each(|value| list.push(semaphore.at(value)));
    let clone = list.clone();
    assert_eq!(list.swap_remove(0).map(|entry| entry.value()), Some(1));
    assert!(list.swap_remove(3).is_none() && list.swap_remove(usize::MAX).is_none());
    assert_eq!((values(&list), values(&clone)), (vec![4, 2, 3], vec![1, 2, 3, 4]));
}

#[test]
fn a_poll_is_true_only_if_all_are_reached_and_none_has_failed() -> Result<()> {
    let all = semaphores::<2>();
    let list = all_at(&all, 1);
    all[0].signal(1)?;
    assert!(!list.poll());
    all[1].signal(2)?;
    assert!(list.poll());
    all[0].fail(fault("lost"));
    assert!(!list.poll());
    Ok(())
}

#[test]
fn signalling_goes_in_order_and_stops_at_the_first_error() -> Result<()> {
    let [a, b, c] = semaphores();
    Timepoints::from([a.at(1), a.at(2), b.at(5)]).signal()?;
    assert_invalid(Timepoints::from([a.at(3), b.at(5), c.at(1)]).signal(), "must increase");
    assert_eq!([a.query()?, b.query()?, c.query()?], [3, 5, 0]);
    Ok(())
}

#[test]
fn failing_a_list_fails_every_semaphore_that_has_not_failed() {
    let all = semaphores::<3>();
    all[0].fail(fault("earlier"));
    all_at(&all, 1).fail(fault("lost"));
    for (semaphore, cause) in all.iter().zip(["earlier", "lost", "lost"]) {
        assert_failed(semaphore.query(), cause);
    }
}

#[test]
fn a_wait_for_all_ends_with_the_last() -> Result<()> {
    let all = semaphores::<3>();
    let list = all_at(&all, 2);
    Timepoints::from([all[0].at(2), all[1].at(1), all[2].at(3)]).signal()?;
    let deadline = a_moment();
    assert_timed_out(list.wait_all(deadline));
    assert!(has_passed(deadline));
    woken_by(|| all[1].signal(2).unwrap(), |deadline| list.wait_all(deadline))?;
    list.wait_all(Deadline::NOW)
}

#[test]
fn a_wait_for_any_names_the_first_entry_that_was_reached() -> Result<()> {
    let all = semaphores::<3>();
    let list = all_at(&all, 2);
    all[0].signal(1)?;
    assert_timed_out(list.wait_any(a_moment()));
    assert_eq!(woken_by(|| all[2].signal(2).unwrap(), |deadline| list.wait_any(deadline))?, 2);
    all[1].signal(3)?;
    assert_eq!(list.wait_any(Deadline::NOW)?, 1);
    Ok(())
}

#[test]
fn all_of_none_succeeds_and_any_of_none_is_refused() -> Result<()> {
    let none = Timepoints::new();
    assert!(none.poll());
    assert_invalid(none.wait_any(Deadline::NOW), "any of no timepoints");
    none.signal().and(none.wait_all(Deadline::NOW))
}

#[test]
fn one_failure_ends_a_wait_at_once_even_on_an_entry_that_was_reached() -> Result<()> {
    for failing in 0..2 {
        let all = semaphores::<2>();
        let (list, fail) = (all_at(&all, 1), || all[failing].fail(fault("lost")));
        all[0].signal(1)?;
        assert_failed(woken_by(fail, |deadline| list.wait_all(deadline)), "lost");
        assert_failed(list.wait_any(Deadline::NOW), "lost");
    }
    Ok(())
}

#[test]
fn a_list_may_name_one_semaphore_twice() -> Result<()> {
    let [semaphore] = semaphores();
    let list = Timepoints::from([semaphore.at(2), semaphore.at(1)]);
    semaphore.signal(1)?;
    assert_eq!(list.wait_any(Deadline::NOW)?, 1);
    woken_by(|| semaphore.signal(2).unwrap(), |deadline| list.wait_all(deadline))
}
