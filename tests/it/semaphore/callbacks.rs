//! Waits that end in a call.

use std::sync::mpsc::TryRecvError::{Disconnected, Empty};

use fencepool::Timepoints;

use super::*;

#[test]
fn callbacks_run_once_when_due_by_value_and_then_by_age() -> Result<()> {
    let ([semaphore], (tell, told)) = (semaphores(), channel());
    for (value, name) in [(3, 'c'), (1, 'a'), (3, 'd'), (4, 'e'), (2, 'b')] {
        let tell = tell.clone();
        semaphore.at(value).on_reached(Deadline::NEVER, move |outcome| {
            tell.send(if outcome.is_ok() { name } else { '!' }).unwrap();
        })?;
    }
    for (value, names) in [(3, "abcd"), (4, "e"), (5, "")] {
        semaphore.signal(value)?;
        assert_eq!(told.try_iter().collect::<String>(), names);
    }
    Ok(())
}

#[test]
fn a_wait_that_is_over_calls_back_before_it_returns() -> Result<()> {
    let semaphore = Semaphore::new(1)?;
    assert_timed_out(listen(&semaphore.at(2), Deadline::NOW).try_recv().unwrap());
    listen(&semaphore.at(1), patience()).try_recv().unwrap()?;
    listen(&semaphore.at(1), Deadline::NOW).try_recv().unwrap()
}

#[test]
fn each_callback_times_out_at_its_own_deadline() -> Result<()> {
    let [semaphore] = semaphores();
    let late = listen(&semaphore.at(1), Deadline::after(10 * PATIENCE));
    // The second finds the timer asleep until the later deadline.
    for _ in 0..2 {
        std::thread::sleep(MOMENT);
        let deadline = a_moment();
        assert_timed_out(listen(&semaphore.at(1), deadline).recv_timeout(PATIENCE).unwrap());
        assert!(has_passed(deadline));
    }
    assert_eq!(late.try_recv().unwrap_err(), Empty);
    semaphore.signal(1)?;
    late.try_recv().unwrap()
}

#[test]
fn callbacks_with_one_deadline_all_time_out() {
    let ([semaphore], deadline) = (semaphores(), Deadline::after(4 * MOMENT));
    for told in [1, 1, 2].map(|value| listen(&semaphore.at(value), deadline)) {
        assert_timed_out(told.recv_timeout(PATIENCE).unwrap());
    }
}

#[test]
fn a_cancelled_callback_is_dropped_and_its_neighbour_still_runs() -> Result<()> {
    let ([semaphore], (tell, told)) = (semaphores(), channel());
    let callback = semaphore.at(1).on_reached(patience(), move |_| tell.send(()).unwrap())?;
    let neighbour = listen(&semaphore.at(1), Deadline::NEVER);
    assert!(callback.cancel());
    assert_eq!(told.try_recv(), Err(Disconnected));
    semaphore.signal(1)?;
    neighbour.try_recv().unwrap()
}

#[test]
fn cancelling_after_the_call_says_that_it_is_too_late() -> Result<()> {
    let [semaphore] = semaphores();
    let callback = semaphore.at(1).on_reached(Deadline::NEVER, drop)?;
    semaphore.signal(1)?;
    assert!(!callback.cancel());
    assert!(!semaphore.at(1).on_reached(Deadline::NEVER, drop)?.cancel());
    Ok(())
}

#[test]
fn a_cancelled_callback_may_own_the_last_handle() -> Result<()> {
    let [semaphore] = semaphores();
    let timepoint = semaphore.at(1);
    assert!(timepoint.on_reached(Deadline::NEVER, move |_| drop(semaphore))?.cancel());
    assert_failed(timepoint.is_reached(), "nobody can signal");
    Ok(())
}

#[test]
fn a_panic_in_a_callback_loses_no_other_waiter() -> Result<()> {
    let [semaphore] = semaphores();
    for value in 1..=2 {
        semaphore.at(value).on_reached(Deadline::NEVER, |_| panic!("on purpose"))?;
    }
    let [first, second] = [1, 2].map(|value| listen(&semaphore.at(value), Deadline::NEVER));
    semaphore.signal(1)?;
    first.try_recv().unwrap()?;
    semaphore.at(1).on_reached(Deadline::NEVER, |_| panic!("on purpose"))?;
    semaphore.fail(fault("lost"));
    assert_failed(second.try_recv().unwrap(), "lost");
    Ok(())
}

#[test]
fn a_panic_at_a_deadline_does_not_stop_later_deadlines() -> Result<()> {
    let [semaphore] = semaphores();
    semaphore.at(1).on_reached(a_moment(), |_| panic!("on purpose"))?;
    let later = listen(&semaphore.at(1), Deadline::after(2 * MOMENT));
    assert_timed_out(later.recv_timeout(PATIENCE).unwrap());
    Ok(())
}

#[test]
fn a_panic_in_a_callback_does_not_fail_the_queue_that_signalled() -> Result<()> {
    let ([start, end], queue) = (semaphores(), Device::host().queue()?);
    end.at(1).on_reached(Deadline::NEVER, |_| panic!("on purpose"))?;
    queue.wait_for(&start.at(1))?;
    queue.signal(&end.at(1))?;
    start.signal(1)?;
    queue.synchronize(patience())
}

#[test]
fn a_callback_may_use_its_own_semaphore() -> Result<()> {
    let ([semaphore], (tell, told)) = (semaphores(), channel());
    let (same, doomed) = (semaphore.clone(), semaphore.at(9).on_reached(patience(), drop)?);
    let reenter = move || {
        assert!(same.query()? == 1 && doomed.cancel());
        let next = listen(&same.at(2), patience());
        same.signal(2)?;
        next.try_recv().unwrap()?;
        Timepoints::from([same.at(1), same.at(2)]).wait_all(Deadline::NOW)?;
        same.fail(fault("from within"));
        Ok(())
    };
    semaphore.at(1).on_reached(Deadline::NEVER, move |_| tell.send(reenter()).unwrap())?;
    let [sibling, later] = [1, 3].map(|value| listen(&semaphore.at(value), Deadline::NEVER));
    semaphore.signal(1)?;
    assert_failed(later.try_recv().unwrap(), "from within");
    sibling.try_recv().unwrap().and(told.try_recv().unwrap())
}

#[test]
fn a_callback_at_a_deadline_may_set_another_and_block_until_one() -> Result<()> {
    let ([semaphore], (tell, told)) = (semaphores(), channel());
    let timepoint = semaphore.at(1);
    semaphore.at(1).on_reached(a_moment(), move |_| {
        assert_timed_out(timepoint.begin_wait(a_moment()).block());
        timepoint.on_reached(a_moment(), move |outcome| tell.send(outcome).unwrap()).unwrap();
    })?;
    assert_timed_out(told.recv_timeout(PATIENCE).unwrap());
    Ok(())
}

#[test]
fn a_callback_may_wait_for_a_queue_that_the_same_signal_lets_go() -> Result<()> {
    let ([start, end], (tell, told)) = (semaphores(), channel());
    let (queue, ended) = (Device::host().queue()?, end.at(1));
    start.at(1).on_reached(Deadline::NEVER, move |_| tell.send(ended.wait(patience())).unwrap())?;
    queue.wait_for(&start.at(1))?;
    queue.signal(&end.at(1))?;
    start.signal(1)?;
    told.try_recv().unwrap()
}

#[test]
fn a_callback_may_use_the_queue_that_signalled() -> Result<()> {
    let ([start, end], (tell, told)) = (semaphores(), channel());
    let queue = Arc::new(Device::host().queue()?);
    let (same, next) = (queue.clone(), end.at(2));
    let reenter = move || {
        same.submit([&same.alloc(64)?], |[bytes]| bytes.fill(1))?;
        same.signal(&next)
    };
    end.at(1).on_reached(Deadline::NEVER, move |_| tell.send(reenter()).unwrap())?;
    queue.wait_for(&start.at(1))?;
    queue.signal(&end.at(1))?;
    start.signal(1)?;
    told.recv_timeout(PATIENCE).unwrap()?;
    end.at(2).wait(patience())
}

/// Each link also waits for what it has signalled, which must hold at any depth.
#[test]
fn a_long_chain_of_callbacks_does_not_overflow_the_stack() -> Result<()> {
    const LINKS: u64 = 10_000;
    let [semaphore, side] = semaphores();
    for value in 1..LINKS {
        let (same, side) = (semaphore.clone(), side.clone());
        semaphore.at(value).on_reached(Deadline::NEVER, move |_| {
            let wait = side.at(value).begin_wait(Deadline::NEVER);
            side.signal(value).unwrap();
            wait.block().and_then(|()| same.signal(value + 1)).unwrap();
        })?;
    }
    semaphore.signal(1)?;
    assert_eq!(semaphore.query()?, LINKS);
    listen(&semaphore.at(LINKS), Deadline::NEVER).try_recv().unwrap()
}
