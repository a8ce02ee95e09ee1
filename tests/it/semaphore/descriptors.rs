//! Timepoints as file descriptors.

use std::io::{Write, pipe};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::io::{Errno, FdFlags, fcntl_getfd, read, retry_on_intr, write};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::*;

/// What `poll` reports of `fd` within `time`.
pub fn poll(fd: impl AsFd, time: Duration) -> PollFlags {
    let (mut fds, time) = ([PollFd::new(&fd, PollFlags::IN)], Timespec::try_from(time).unwrap());
    retry_on_intr(|| rustix::event::poll(&mut fds, Some(&time))).unwrap();
    fds[0].revents()
}

#[track_caller]
fn assert_reached(fd: &OwnedFd) {
    assert_eq!(poll(fd, PATIENCE) - PollFlags::HUP, PollFlags::IN);
    assert_eq!(read(fd, &mut [0; 8]), Ok(1));
}

#[track_caller]
fn assert_broken(fd: &OwnedFd) {
    assert!(poll(fd, PATIENCE).contains(PollFlags::IN | PollFlags::ERR));
    assert_eq!(read(fd, &mut [0; 8]), Err(Errno::CONNRESET));
}

pub fn event() -> OwnedFd {
    eventfd(0, EventfdFlags::CLOEXEC).unwrap()
}

pub fn set(event: &OwnedFd) {
    write(event, &1u64.to_ne_bytes()).unwrap();
}

#[test]
fn an_export_becomes_readable_when_its_value_is_reached() -> Result<()> {
    let [semaphore] = semaphores();
    let (one, other) = (semaphore.at(2).export_fd()?, semaphore.at(2).export_fd()?);
    semaphore.signal(1)?;
    assert!(poll(&one, MOMENT).is_empty());
    assert_eq!(
        (read(&one, &mut [0]), fcntl_getfd(&one)),
        (Err(Errno::AGAIN), Ok(FdFlags::CLOEXEC))
    );
    woken_by(|| semaphore.signal(2).unwrap(), |_| assert_reached(&one));
    let late = semaphore.at(2).export_fd()?;
    drop(semaphore);
    [other, late].iter().for_each(assert_reached);
    Ok(())
}

#[test]
fn an_export_reports_an_error_if_its_value_will_never_come() -> Result<()> {
    let [failed, dropped] = semaphores();
    let before = [failed.at(1).export_fd()?, dropped.at(1).export_fd()?];
    failed.fail(fault("lost"));
    drop(dropped);
    before.iter().chain([&failed.at(0).export_fd()?]).for_each(assert_broken);
    Ok(())
}

#[test]
fn an_export_follows_a_queue() -> Result<()> {
    let ((sim, _, [queue]), [semaphore]) = (simulated(), semaphores());
    let fd = semaphore.at(1).export_fd()?;
    queue.signal(&semaphore.at(1))?;
    drop(semaphore);
    assert!(poll(&fd, Duration::ZERO).is_empty());
    sim.complete_all();
    assert_reached(&fd);
    Ok(())
}

#[test]
fn tokio_awaits_exports_and_timepoints() -> Result<()> {
    let [started, reached, failed] = semaphores();
    let (good, bad) = (reached.at(1).export_fd()?, failed.at(1).export_fd()?);
    let end = || {
        started.signal(1).unwrap();
        std::thread::sleep(MOMENT);
        reached.signal(1).unwrap();
        failed.fail(fault("lost"));
    };
    let task = async {
        // SAFETY: an `OwnedFd` keeps its descriptor open, and always gives the same one.
        let [good, bad] = [good, bad].map(|fd| unsafe { AsyncFd::register(fd) }.unwrap());
        started.at(1).await?;
        assert!(good.readable().await.unwrap().ready().is_readable());
        assert!(reached.at(1).is_reached()?);
        assert!(bad.ready(Interest::ERROR).await.unwrap().ready().is_error());
        assert_failed(failed.at(1).begin_wait(patience()).await, "lost");
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    woken_by(end, |_| runtime.block_on(task))
}

#[test]
fn an_import_signals_when_it_becomes_readable_and_is_not_read() -> Result<()> {
    let ([semaphore], event) = (semaphores(), event());
    semaphore.import_fd(3, &event)?;
    let told = listen(&semaphore.at(3), Deadline::NEVER);
    assert_timed_out(semaphore.at(1).wait(a_moment()));
    set(&event);
    told.recv_timeout(PATIENCE).unwrap()?;
    assert_eq!((semaphore.query()?, poll(&event, Duration::ZERO)), (3, PollFlags::IN));
    Ok(())
}

#[test]
fn an_import_that_is_readable_signals_before_the_call_returns() -> Result<()> {
    let ([semaphore], event) = (semaphores(), event());
    let told = listen(&semaphore.at(1), Deadline::NEVER);
    set(&event);
    semaphore.import_fd(1, &event)?;
    told.try_recv().unwrap()
}

#[test]
fn a_query_sees_a_readable_import_at_once() -> Result<()> {
    let ([semaphore], event) = (semaphores(), event());
    semaphore.import_fd(1, &event)?;
    set(&event);
    assert_eq!(semaphore.query()?, 1);
    Ok(())
}

#[test]
fn an_import_outlives_the_callers_descriptor_and_the_last_handle() -> Result<()> {
    let ([semaphore], (reader, mut writer)) = (semaphores(), pipe().unwrap());
    let told = listen(&semaphore.at(1), Deadline::NEVER);
    semaphore.import_fd(1, reader)?;
    drop(semaphore);
    writer.write_all(b"x").unwrap();
    drop(writer);
    told.recv_timeout(PATIENCE).unwrap()
}

#[test]
fn imports_take_effect_in_the_order_of_their_values() -> Result<()> {
    let ([semaphore], events) = (semaphores(), [(); 100].map(|()| event()));
    let told = listen(&semaphore.at(101), Deadline::NEVER);
    (2..).zip(&events).try_for_each(|(value, event)| semaphore.import_fd(value, event))?;
    events[1..].iter().for_each(set);
    assert_invalid(semaphore.signal(200), "still under way");
    semaphore.signal(1)?;
    assert_timed_out(semaphore.at(2).wait(a_moment()));
    set(&events[0]);
    told.recv_timeout(PATIENCE).unwrap()
}

#[test]
fn one_descriptor_may_be_imported_many_times() -> Result<()> {
    let (all, event) = (semaphores::<3>(), event());
    let told = all.each_ref().map(|semaphore| listen(&semaphore.at(1), Deadline::NEVER));
    all.iter().try_for_each(|semaphore| semaphore.import_fd(1, &event))?;
    set(&event);
    told.iter().try_for_each(|told| told.recv_timeout(PATIENCE).unwrap())
}

#[test]
fn an_import_that_ends_with_no_data_fails_the_semaphore() -> Result<()> {
    let (all, (reader, writer)) = (semaphores::<2>(), pipe().unwrap());
    let (near, far) = UnixStream::pair().unwrap();
    let told = all.each_ref().map(|semaphore| listen(&semaphore.at(1), Deadline::NEVER));
    all[0].import_fd(1, reader).and(all[1].import_fd(1, near))?;
    drop(writer);
    far.shutdown(Shutdown::Write).unwrap();
    for told in told {
        assert_failed(told.recv_timeout(PATIENCE).unwrap(), "other end was closed");
    }
    Ok(())
}

#[test]
fn an_export_that_is_imported_carries_success_and_failure_to_a_queue() -> Result<()> {
    let ([source, copy], queue) = (semaphores(), Device::host().queue()?);
    (1..=2).try_for_each(|value| copy.import_fd(value, source.at(value).export_fd()?))?;
    queue.wait_for(&copy.at(1))?;
    assert_timed_out(queue.synchronize(a_moment()));
    source.signal(1)?;
    woken(|deadline| queue.synchronize(deadline))?;
    queue.wait_for(&copy.at(2))?;
    source.fail(fault("lost"));
    assert_failed(woken(|deadline| queue.synchronize(deadline)), "has an error");
    Ok(())
}

#[test]
fn a_descriptor_that_can_never_signal_is_refused_and_changes_nothing() -> Result<()> {
    let (semaphore, (reader, writer)) = (Semaphore::new(1)?, pipe().unwrap());
    // SAFETY: no descriptor has this number, so there is nothing to touch by mistake.
    let closed = unsafe { BorrowedFd::borrow_raw(i32::MAX) };
    assert_invalid(semaphore.import_fd(2, closed), "it is closed");
    assert_invalid(semaphore.import_fd(2, &writer), "write-only");
    assert_invalid(semaphore.import_fd(1, &reader), "must increase");
    drop(writer);
    assert_eq!(poll(&reader, PATIENCE), PollFlags::HUP);
    assert_invalid(semaphore.import_fd(2, &reader), "other end was closed");
    semaphore.signal(2)?;
    semaphore.fail(fault("lost"));
    assert_failed(semaphore.import_fd(3, event()), "lost");
    Ok(())
}

#[test]
fn a_callback_on_an_import_may_panic_or_import_again() -> Result<()> {
    let ([semaphore], [first, second]) = (semaphores(), [event(), event()]);
    let (same, told) = (semaphore.clone(), listen(&semaphore.at(2), Deadline::NEVER));
    semaphore.at(1).on_reached(Deadline::NEVER, move |_| {
        same.import_fd(2, &second).unwrap();
        set(&second);
        panic!("on purpose");
    })?;
    semaphore.import_fd(1, &first)?;
    set(&first);
    told.recv_timeout(PATIENCE).unwrap()
}
