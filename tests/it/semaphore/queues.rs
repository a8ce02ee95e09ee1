//! Queues that wait and signal, and markers that are exported and imported.

use fencepool::Timepoints;
use fencepool::backend::sim::Pace;

use super::*;

#[test]
fn a_signal_takes_effect_when_the_work_ahead_of_it_completes() -> Result<()> {
    let ((sim, _, [queue]), [semaphore]) = (simulated(), semaphores());
    let told = listen(&semaphore.at(3), Deadline::NEVER);
    queue.signal(&semaphore.at(3))?;
    assert!(told.try_recv().is_err() && semaphore.query()? == 0);
    sim.complete(queue.stream());
    told.try_recv().unwrap()?;
    assert_eq!(semaphore.query()?, 3);
    sim.take_log();
    semaphore.signal(4)?;
    assert_eq!(sim.take_log(), []);
    Ok(())
}

#[test]
fn a_wait_for_a_submitted_signal_is_left_to_the_device() -> Result<()> {
    for wanted in [2, 3] {
        let ((sim, _, [a, b]), [semaphore]) = (simulated(), semaphores());
        a.signal(&semaphore.at(3))?;
        b.wait_for(&semaphore.at(wanted))?;
        b.wait_for(&semaphore.at(wanted))?;
        a.wait_for(&semaphore.at(wanted))?;
        assert_eq!(waits_and_holds(&sim), (1, 0));
        assert!(can_finish(&sim, &b)?);
        assert_eq!(semaphore.query()?, 3);
    }
    Ok(())
}

#[test]
fn a_wait_for_a_value_that_was_reached_calls_no_driver() -> Result<()> {
    let (sim, _, [queue]) = simulated();
    sim.take_log();
    queue.wait_for(&Semaphore::new(3)?.at(3))?;
    assert_eq!(sim.take_log(), []);
    Ok(())
}

#[test]
fn a_wait_may_come_before_its_signal() -> Result<()> {
    let ((sim, _, [a, b]), [semaphore]) = (simulated(), semaphores());
    b.wait_for(&semaphore.at(2))?;
    semaphore.signal(1)?;
    assert!(!can_finish(&sim, &b)?);
    semaphore.signal(2)?;
    assert!(can_finish(&sim, &b)?);
    b.wait_for(&semaphore.at(3))?;
    a.signal(&semaphore.at(4))?;
    assert!(!b.record()?.is_complete()?);
    sim.complete(a.stream());
    assert!(can_finish(&sim, &b)?);
    Ok(())
}

#[test]
fn a_signal_is_ordered_after_the_one_before_it() -> Result<()> {
    let ((sim, _, [a, b]), [semaphore]) = (simulated(), semaphores());
    a.signal(&semaphore.at(1))?;
    let first = a.frontier();
    b.signal(&semaphore.at(2))?;
    assert_eq!(waits_and_holds(&sim), (1, 0));
    assert_eq!(b.frontier().epoch(a.now().timeline()), first.epoch(a.now().timeline()) - 1);
    assert_invalid(semaphore.signal(3), "wait for 2, which is still under way");
    sim.complete(a.stream());
    assert_eq!(semaphore.query()?, 1);
    sim.complete(b.stream());
    semaphore.signal(3)
}

#[test]
fn a_signal_must_be_above_those_that_are_sure_to_come() -> Result<()> {
    let ((sim, _, [a, b]), semaphore) = (simulated(), Semaphore::new(2)?);
    assert_invalid(a.signal(&semaphore.at(2)), "is already at 2");
    a.signal(&semaphore.at(5))?;
    sim.take_log();
    for value in [4, 5] {
        assert_invalid(b.signal(&semaphore.at(value)), "already has a signal submitted for 5");
    }
    assert_eq!(sim.take_log(), []);
    assert_invalid(semaphore.signal(4), "already has a signal submitted for 5");
    sim.complete_all();
    assert_eq!(semaphore.query()?, 5);
    Ok(())
}

#[test]
fn a_queue_cannot_signal_what_it_waits_for() -> Result<()> {
    let ((_, _, [queue]), [semaphore]) = (simulated(), semaphores());
    queue.wait_for(&semaphore.at(2))?;
    for value in [1, 2] {
        assert_invalid(queue.signal(&semaphore.at(value)), "waits for the value");
    }
    queue.signal(&semaphore.at(3))?;
    assert_invalid(semaphore.signal(3), "already has a signal submitted for 3");
    Ok(())
}

#[test]
fn steps_may_be_submitted_in_any_order() -> Result<()> {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let ((sim, _, queues), [semaphore]) = (simulated::<3>(), semaphores());
        for step in order {
            queues[step].wait_for(&semaphore.at(step as u64 + 1))?;
            queues[step].signal(&semaphore.at(step as u64 + 2))?;
        }
        sim.complete_all();
        assert_eq!(semaphore.query()?, 0);
        semaphore.signal(1)?;
        for (queue, value) in queues.iter().zip(2..) {
            sim.complete(queue.stream());
            assert_eq!(semaphore.query()?, value, "{order:?}");
        }
    }
    Ok(())
}

#[test]
fn a_wait_behind_a_gate_is_left_to_the_device_if_no_lower_signal_can_come() -> Result<()> {
    let ((sim, _, [a, b, c]), [gate]) = (simulated(), semaphores());
    let semaphore = Semaphore::new(10)?;
    a.signal(&semaphore.at(20))?;
    a.wait_for(&gate.at(1))?;
    [21, 22, 24].into_iter().try_for_each(|value| a.signal(&semaphore.at(value)))?;
    sim.take_log();
    b.wait_for(&semaphore.at(22))?;
    assert_eq!(waits_and_holds(&sim), (1, 0));
    b.wait_for(&semaphore.at(23))?;
    assert_eq!(waits_and_holds(&sim), (0, 1));
    c.wait_for(&semaphore.at(24))?;
    assert_eq!(waits_and_holds(&sim), (1, 1));
    Ok(())
}

/// A's signal is not ordered after B's, though it has to be, and only the device knows.
#[test]
fn no_waiter_runs_ahead_of_a_lower_signal_that_came_in_later() -> Result<()> {
    for waits_first in [true, false] {
        let ((sim, _, [a, b, c]), [gate, semaphore, stall]) = (simulated(), semaphores());
        a.wait_for(&gate.at(1))?;
        a.signal(&semaphore.at(2))?;
        waits_first.then(|| c.wait_for(&semaphore.at(2))).transpose()?;
        b.wait_for(&stall.at(1))?;
        b.signal(&semaphore.at(1))?;
        (!waits_first).then(|| c.wait_for(&semaphore.at(2))).transpose()?;
        gate.signal(1)?;
        sim.complete_all();
        assert!(!can_finish(&sim, &c)? && semaphore.query()? == 0);
        stall.signal(1)?;
        sim.complete(b.stream());
        assert!(can_finish(&sim, &c)? && semaphore.query()? == 2);
    }
    Ok(())
}

#[test]
fn a_queue_that_fails_fails_what_it_was_to_signal_and_whoever_waits() -> Result<()> {
    let ((sim, _, [a, b]), [first, second]) = (simulated(), semaphores());
    b.wait_for(&first.at(1))?;
    b.signal(&second.at(1))?;
    a.signal(&first.at(1))?;
    sim.fail(a.stream(), fault("lost"));
    assert_failed(first.query(), "lost");
    assert_failed(second.query(), "lost");
    assert_failed(b.record(), "lost");
    let [healthy] = semaphores();
    assert_failed(a.signal(&healthy.at(1)), "lost");
    assert_failed(a.wait_for(&healthy.at(0)), "lost");
    healthy.signal(1)
}

#[test]
fn a_semaphore_that_fails_fails_the_queues_that_wait_and_no_others() -> Result<()> {
    let ((sim, _, [a, early, late]), [semaphore]) = (simulated(), semaphores());
    a.signal(&semaphore.at(1))?;
    early.wait_for(&semaphore.at(1))?;
    late.wait_for(&semaphore.at(2))?;
    semaphore.fail(fault("lost"));
    assert_failed(can_finish(&sim, &early), "lost");
    assert_failed(can_finish(&sim, &late), "lost");
    assert_failed(a.wait_for(&semaphore.at(0)), "lost");
    assert_failed(a.signal(&semaphore.at(3)), "lost");
    assert!(can_finish(&sim, &a)?);
    assert_failed(semaphore.query(), "lost");
    Ok(())
}

#[test]
fn a_submitted_signal_outlives_its_queue_and_the_last_handle() -> Result<()> {
    let ((sim, _, [queue]), [semaphore]) = (simulated(), semaphores());
    let [promised, beyond] = [1, 2].map(|value| listen(&semaphore.at(value), Deadline::NEVER));
    queue.signal(&semaphore.at(1))?;
    drop((queue, semaphore));
    assert!(promised.try_recv().is_err());
    sim.complete_all();
    assert_failed(beyond.try_recv().unwrap(), "nobody can signal");
    promised.try_recv().unwrap()
}

#[test]
fn a_driver_that_refuses_a_hold_leaves_the_queue_and_the_semaphore_usable() -> Result<()> {
    let ((sim, _, [queue]), [semaphore]) = (simulated(), semaphores());
    sim.set_fault(|call| matches!(call, Call::Hold { .. }).then(|| fault("no holds")));
    assert_failed(queue.wait_for(&semaphore.at(1)), "no holds");
    queue.signal(&semaphore.at(1))?;
    assert!(can_finish(&sim, &queue)? && semaphore.query()? == 1);
    Ok(())
}

#[test]
fn one_semaphore_joins_queues_of_different_backends() -> Result<()> {
    let ((sim, _, [device]), [semaphore]) = (simulated(), semaphores());
    let (host, (tell, told)) = (Device::host().queue()?, channel());
    device.signal(&semaphore.at(1))?;
    host.wait_for(&semaphore.at(1))?;
    host.submit([], move |[]| tell.send(()).unwrap())?;
    host.signal(&semaphore.at(2))?;
    device.wait_for(&semaphore.at(2))?;
    assert!(told.recv_timeout(MOMENT).is_err());
    sim.set_pace(Pace::WhenAwaited);
    woken(|deadline| device.synchronize(deadline))?;
    assert!(told.try_recv().is_ok() && semaphore.query()? == 2);
    Ok(())
}

#[test]
fn threads_that_race_to_signal_leave_the_highest_value() -> Result<()> {
    let ([semaphore], device) = (semaphores(), Device::host());
    std::thread::scope(|threads| {
        for first in 1..=3 {
            let (queue, semaphore) = (device.queue().unwrap(), &semaphore);
            threads.spawn(move || {
                for result in (first..=300).step_by(3).map(|it| queue.signal(&semaphore.at(it))) {
                    assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Invalid));
                }
            });
        }
    });
    woken(|deadline| semaphore.at(300).wait(deadline))
}

#[test]
fn a_marker_is_exported_only_once_its_signal_is_submitted() -> Result<()> {
    let ((sim, _, [queue]), [gate, semaphore]) = (simulated(), semaphores());
    assert_invalid(semaphore.at(5).marker(), "no queue has submitted");
    queue.signal(&semaphore.at(5))?;
    queue.wait_for(&gate.at(1))?;
    queue.signal(&semaphore.at(9))?;
    assert_invalid(semaphore.at(8).marker(), "no queue has submitted");
    let (first, second) = (semaphore.at(4).marker()?.unwrap(), semaphore.at(9).marker()?.unwrap());
    assert!(!first.query()?);
    sim.complete_all();
    assert!(first.query()? && !second.query()? && semaphore.at(5).marker()?.is_none());
    Ok(())
}

#[test]
fn imported_markers_take_effect_in_the_order_of_their_values() -> Result<()> {
    let ((sim, _, [a, b, c]), [semaphore]) = (simulated(), semaphores());
    semaphore.import_marker(5, recorded(&b)?)?;
    semaphore.import_marker(2, recorded(&a)?)?;
    assert_invalid(semaphore.import_marker(5, recorded(&a)?), "already has a signal");
    c.wait_for(&semaphore.at(2))?;
    sim.complete(b.stream());
    assert_invalid(semaphore.import_marker(4, recorded(&a)?), "submitted for 5");
    assert!(!can_finish(&sim, &c)? && semaphore.query()? == 0);
    sim.complete(a.stream());
    assert!(can_finish(&sim, &c)? && semaphore.query()? == 5);
    semaphore.import_marker(6, recorded(&a)?)?;
    sim.fail(a.stream(), fault("lost"));
    assert_failed(semaphore.query(), "lost");
    Ok(())
}

/// Complete, but its report never comes.
#[derive(Debug)]
struct Silent;

// SAFETY: there is no work ahead of it.
unsafe impl Marker for Silent {
    fn query(&self) -> Result<bool> {
        Ok(true)
    }

    fn notify(self: Arc<Self>, _: fencepool::backend::Completion) {}
}

#[test]
fn the_host_sees_what_has_completed_without_waiting_for_the_report() -> Result<()> {
    let looks: [fn(&Semaphore) -> bool; 6] = [
        |it| it.query().is_ok_and(|value| value == 2),
        |it| it.signal(3).is_ok(),
        |it| it.at(2).is_reached().unwrap(),
        |it| it.at(2).wait(Deadline::NOW).is_ok(),
        |it| it.at(2).begin_wait(Deadline::NOW).block().is_ok(),
        |it| Timepoints::from([it.at(2)]).wait_all(Deadline::NOW).is_ok(),
    ];
    for (at, look) in looks.into_iter().enumerate() {
        let [semaphore] = semaphores();
        (1..=2).try_for_each(|value| semaphore.import_marker(value, Arc::new(Silent)))?;
        assert!(look(&semaphore), "look {at}");
    }
    Ok(())
}
