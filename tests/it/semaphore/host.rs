//! Query, signal, fail and blocking waits, from the host.

use std::thread;

use super::*;
use crate::allocations;

#[test]
fn it_starts_at_its_initial_value_and_follows_its_signals() -> Result<()> {
    let semaphore = Semaphore::new(5)?;
    assert_eq!(semaphore.query()?, 5);
    for value in [6, 7, 1000, u64::MAX] {
        assert!(!semaphore.at(value).is_reached()?);
        semaphore.clone().signal(value)?;
        assert_eq!(semaphore.query()?, value);
        assert!(semaphore.at(value).is_reached()? && semaphore.at(value - 1).is_reached()?);
    }
    Ok(())
}

#[test]
fn a_signal_that_does_not_increase_is_refused_and_changes_nothing() -> Result<()> {
    let semaphore = Semaphore::new(5)?;
    let told = listen(&semaphore.at(6), Deadline::NEVER);
    assert_invalid(semaphore.signal(5), "it is 5, and the semaphore is already at 5");
    assert_invalid(semaphore.signal(0), "must increase");
    assert_eq!(semaphore.query()?, 5);
    assert!(told.try_recv().is_err());
    semaphore.signal(6)?;
    told.try_recv().unwrap()
}

#[test]
fn a_wait_for_a_value_that_was_reached_or_passed_ends_at_once() -> Result<()> {
    let semaphore = Semaphore::new(5)?;
    [0, 4, 5].into_iter().try_for_each(|value| semaphore.at(value).wait(Deadline::NOW))
}

#[test]
fn a_wait_times_out_at_its_deadline_and_no_sooner() -> Result<()> {
    let (semaphore, deadline) = (Semaphore::new(5)?, a_moment());
    assert_timed_out(semaphore.at(6).wait(Deadline::NOW));
    assert_timed_out(semaphore.at(6).wait(deadline));
    assert!(has_passed(deadline));
    semaphore.signal(6)?;
    semaphore.at(6).wait(deadline)
}

#[test]
fn lower_signals_neither_end_a_wait_nor_stretch_its_deadline() {
    let [semaphore] = semaphores();
    thread::scope(|threads| {
        let waiter = threads.spawn(|| {
            let deadline = a_moment();
            assert_timed_out(semaphore.at(u64::MAX).wait(deadline));
            assert!(has_passed(deadline));
        });
        let mut values = (1..).take_while(|_| !waiter.is_finished());
        woken(|end| values.find(|&value| semaphore.signal(value).is_err() || has_passed(end)));
    });
}

#[test]
fn one_signal_wakes_every_waiter_at_or_below_it() {
    let [semaphore] = semaphores();
    thread::scope(|threads| {
        for timepoint in [1, 3, 3, 7].map(|value| semaphore.at(value)) {
            threads.spawn(move || woken(|deadline| timepoint.wait(deadline)).unwrap());
        }
        thread::sleep(MOMENT);
        semaphore.signal(7).unwrap();
    });
}

#[test]
fn two_threads_take_turns() {
    let [semaphore] = semaphores();
    let play = |first: u64| {
        for value in (first..200).step_by(2) {
            woken(|deadline| semaphore.at(value).wait(deadline)).unwrap();
            semaphore.signal(value + 1).unwrap();
        }
    };
    thread::scope(|threads| {
        threads.spawn(|| play(1));
        play(0);
    });
    assert_eq!(semaphore.query().unwrap(), 200);
}

#[test]
fn failure_is_sticky_and_the_first_error_wins() -> Result<()> {
    let semaphore = Semaphore::new(5)?;
    semaphore.fail(Error::new(ErrorKind::Unavailable, "first"));
    semaphore.fail(fault("second"));
    let assert_first = |result: Result<()>| assert_error(result, ErrorKind::Unavailable, "first");
    assert_first(semaphore.signal(6));
    assert_first(semaphore.query().map(drop));
    let timepoints = [5, 6].map(|value| semaphore.at(value));
    drop(semaphore);
    for timepoint in timepoints {
        assert_first(timepoint.is_reached().map(drop));
        assert_first(timepoint.wait(Deadline::NOW));
        assert_first(timepoint.begin_wait(Deadline::NOW).block());
        assert_first(listen(&timepoint, Deadline::NEVER).try_recv().unwrap());
        assert!(timepoint.frontier().is_none());
    }
    Ok(())
}

#[test]
fn failure_reaches_every_present_waiter() {
    let [semaphore] = semaphores();
    let told = listen(&semaphore.at(u64::MAX), Deadline::NEVER);
    let wait = semaphore.at(2).begin_wait(patience());
    let fail = || semaphore.fail(fault("lost"));
    assert_failed(woken_by(fail, |deadline| semaphore.at(1).wait(deadline)), "lost");
    assert_failed(told.try_recv().unwrap(), "lost");
    assert_failed(wait.block(), "lost");
}

#[test]
fn once_nobody_can_signal_it_only_what_it_reached_succeeds() -> Result<()> {
    let semaphore = Semaphore::new(1)?;
    let (last, reached, beyond) = (semaphore.clone(), semaphore.at(1), semaphore.at(2));
    let told = listen(&beyond, Deadline::NEVER);
    drop(semaphore);
    assert!(!beyond.is_reached()? && told.try_recv().is_err());
    assert_failed(woken_by(|| drop(last), |deadline| beyond.wait(deadline)), "nobody can signal");
    assert_failed(told.try_recv().unwrap(), "nobody can signal");
    assert_failed(listen(&beyond, Deadline::NEVER).try_recv().unwrap(), "nobody can signal");
    reached.wait(Deadline::NOW)?;
    listen(&reached, Deadline::NEVER).try_recv().unwrap()
}

#[test]
fn signalling_and_blocking_do_not_allocate() {
    let [semaphore] = semaphores();
    let allocations = allocations::during(|| {
        assert!(semaphore.at(1).wait(a_moment()).is_err());
        semaphore.signal(1).and_then(|()| semaphore.at(1).wait(Deadline::NEVER)).unwrap();
    });
    assert_eq!(allocations, 0);
}

#[test]
fn waits_that_are_given_up_leave_nothing_behind() -> Result<()> {
    let [semaphore] = semaphores();
    let give_up = |value| {
        assert_timed_out(
            fencepool::Timepoints::from([semaphore.at(value)]).wait_any(Deadline::NOW),
        );
        drop(semaphore.at(value).begin_wait(Deadline::NEVER));
        semaphore.at(value).on_reached(Deadline::NEVER, drop).map(|it| assert!(it.cancel()))
    };
    give_up(1)?;
    let before = allocations::held();
    (2..100).try_for_each(give_up)?;
    assert_eq!(allocations::held(), before);
    Ok(())
}

#[test]
fn it_prints_its_value() -> Result<()> {
    let semaphore = Semaphore::new(41)?;
    assert!(format!("{semaphore:?}").contains("value: Ok(41)"));
    assert!(format!("{:?}", semaphore.at(42)).contains("value: 42"));
    assert_eq!(semaphore.at(42).value(), 42);
    Ok(())
}
