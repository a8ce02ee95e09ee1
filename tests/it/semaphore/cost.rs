//! What many waiters and many short-lived timelines cost, by count.

use std::pin::Pin;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::{fs, thread};

use fencepool::{Frontier, Timepoints};
use nix::sys::resource::{UsageWho::RUSAGE_THREAD, getrusage};

use super::resources::{alone, eventually};
use super::*;
use crate::allocations;

const WAITERS: u64 = 1000;
/// A waiter sleeps once, and may also have to wait for a lock on its way in and out.
const FEW: u64 = 5;

/// How often this thread goes to sleep during `wait`.
fn sleeps_in(wait: impl FnOnce() -> Result<()>) -> u64 {
    let sleeps = || getrusage(RUSAGE_THREAD).unwrap().voluntary_context_switches() as u64;
    let before = sleeps();
    wait().unwrap();
    sleeps() - before
}

/// Returns once the process's other threads are all asleep.
fn let_the_others_settle() {
    let is_running = |task: &fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status"));
        status.is_ok_and(|status| status.contains("State:\tR"))
    };
    eventually(|| {
        fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_running).count() <= 1
    });
}

/// Blocks a thread in `wait` for each number, lets them go in order, and gives their sleeps in all.
fn serve(wait: impl Fn(u64) -> Result<()> + Sync, let_go: impl Fn(u64) -> Result<()>) -> u64 {
    let (tell, told) = channel();
    thread::scope(|threads| {
        // They arrive in another order than they leave in.
        for number in (0..WAITERS).map(|at| at * 389 % WAITERS + 1) {
            let (wait, tell) = (&wait, tell.clone());
            let run = move || tell.send((number, sleeps_in(|| wait(number))));
            thread::Builder::new().stack_size(256 << 10).spawn_scoped(threads, run).unwrap();
        }
        let_the_others_settle();
        let one = |number| {
            let_go(number).unwrap();
            let (served, sleeps) = told.recv_timeout(PATIENCE).unwrap();
            assert_eq!(served, number);
            sleeps
        };
        (1..=WAITERS).map(one).sum()
    })
}

#[test]
fn a_signal_wakes_only_the_threads_that_it_serves() {
    alone("cost::a_signal_wakes_only_the_threads_that_it_serves", || {
        let ways: [fn(Timepoint) -> Result<()>; 3] = [
            |it| {
                assert_eq!(allocations::during(|| it.wait(Deadline::NEVER).unwrap()), 0);
                Ok(())
            },
            |it| it.begin_wait(Deadline::NEVER).block(),
            |it| Timepoints::from([it]).wait_all(Deadline::NEVER),
        ];
        for wait in ways {
            let [semaphore] = semaphores();
            let sleeps = serve(|value| wait(semaphore.at(value)), |value| semaphore.signal(value));
            assert!(sleeps <= FEW * WAITERS, "{sleeps}");
        }
        Ok(())
    });
}

#[test]
fn a_queue_wakes_only_the_threads_whose_event_has_completed() {
    alone("cost::a_queue_wakes_only_the_threads_whose_event_has_completed", || {
        let (queue, [steps, other]) = (Device::host().queue()?, semaphores());
        let step = |value| queue.wait_for(&steps.at(value)).and_then(|()| queue.record());
        let events = (1..=WAITERS).map(step).collect::<Result<Vec<_>>>()?;
        let wait = |number| events[number as usize - 1].synchronize(Deadline::NEVER);
        // A wait that the queue is given meanwhile is no news to them either.
        let let_go = |value| queue.wait_for(&other.at(value)).and_then(|()| steps.signal(value));
        let sleeps = serve(wait, let_go);
        assert!(sleeps <= FEW * WAITERS, "{sleeps}");
        Ok(())
    });
}

#[test]
fn a_wait_for_a_whole_list_is_woken_by_its_last_entry() {
    alone("cost::a_wait_for_a_whole_list_is_woken_by_its_last_entry", || {
        let jobs: [_; 100] = semaphores();
        let list: Timepoints = jobs.iter().map(|job| job.at(1)).collect();
        let waiter = thread::spawn(move || sleeps_in(|| list.wait_all(Deadline::NEVER)));
        for job in jobs {
            let_the_others_settle();
            job.signal(1)?;
        }
        let sleeps = waiter.join().unwrap();
        assert!(sleeps <= FEW, "{sleeps}");
        Ok(())
    });
}

#[derive(Default)]
struct Count(AtomicU64);

impl Wake for Count {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_signal_calls_only_the_callbacks_and_wakers_that_it_serves() -> Result<()> {
    let ([semaphore], [wakes, calls]) = (semaphores(), <[Arc<Count>; 2]>::default());
    let (waker, far) = (Waker::from(wakes.clone()), Deadline::after(10 * PATIENCE));
    let poll = |wait: &mut _| Future::poll(Pin::new(wait), &mut Context::from_waker(&waker));
    let mut waits: Vec<_> = (1..=WAITERS).map(|at| semaphore.at(at).begin_wait(far)).collect();
    for (value, wait) in (1..).zip(&mut waits) {
        assert!(poll(wait).is_pending());
        let calls = calls.clone();
        semaphore.at(value).on_reached(far, move |_| calls.wake())?;
    }
    for (value, wait) in (1..).zip(&mut waits) {
        semaphore.signal(value)?;
        assert_eq!([wakes.0.load(Relaxed), calls.0.load(Relaxed)], [value; 2]);
        assert!(poll(wait).is_ready());
    }
    Ok(())
}

#[test]
fn threads_that_time_out_leave_the_others_waiting() -> Result<()> {
    let ([semaphore], impatient_gone) = (semaphores(), Barrier::new(51));
    thread::scope(|threads| {
        for number in 0..100 {
            let (timepoint, gone) = (semaphore.at(number / 4 + 1), &impatient_gone);
            threads.spawn(move || {
                if number % 2 == 0 {
                    return woken(|deadline| timepoint.wait(deadline)).unwrap();
                }
                assert_timed_out(timepoint.wait(a_moment()));
                gone.wait();
            });
        }
        impatient_gone.wait();
        semaphore.signal(10).and_then(|()| semaphore.signal(25))
    })
}

/// Runs 100,000 jobs, of which one in ten is told to fail. Only those may leave memory behind: the
/// cache line that says how far each got, in an array that is 1/32 larger than it need be at most.
fn assert_only_failures_leave_a_trace(job: impl Fn(Option<Error>) -> Result<()>) -> Result<()> {
    let error = |at| (at % 10 == 9).then(|| fault(&format!("job {at:0>200} was lost")));
    (0..5000).try_for_each(|at| job(error(at)))?;
    let before = allocations::held();
    (0..100_000).try_for_each(|at| job(error(at)))?;
    let grown = allocations::held() - before;
    assert!(grown <= 10_000 * 68, "{grown} bytes");
    Ok(())
}

#[test]
fn a_semaphore_for_each_job_leaves_only_how_far_the_failed_ones_got() {
    alone("cost::a_semaphore_for_each_job_leaves_only_how_far_the_failed_ones_got", || {
        assert_only_failures_leave_a_trace(|error| {
            let [semaphore] = semaphores();
            semaphore.at(1).point();
            match error {
                Some(error) => semaphore.fail(error),
                None => semaphore.signal(1)?,
            }
            Ok(())
        })
    });
}

/// A stream that has always finished its work, or failed, and keeps no record of anything.
#[derive(Clone, Debug)]
struct Finished(Option<Error>);

// SAFETY: it has no work to order.
unsafe impl fencepool::backend::Stream for Finished {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        Ok(Arc::new(self.clone()))
    }

    fn record(&self, _: &dyn Marker) -> Result<()> {
        Ok(())
    }

    fn wait(&self, _: &dyn Marker) -> Result<()> {
        Ok(())
    }
}

// SAFETY: it stands for no work.
unsafe impl Marker for Finished {
    fn query(&self) -> Result<bool> {
        self.0.clone().map_or(Ok(true), Err)
    }

    fn notify(self: Arc<Self>, done: fencepool::backend::Completion) {
        done(self.query().map(drop));
    }
}

#[test]
fn a_queue_for_each_job_leaves_only_how_far_the_failed_ones_got() {
    alone("cost::a_queue_for_each_job_leaves_only_how_far_the_failed_ones_got", || {
        let (_, pool, []) = simulated();
        assert_only_failures_leave_a_trace(|error| {
            let queue = pool.queue_on(Arc::new(Finished(error.clone())))?;
            assert_eq!(queue.synchronize(patience()).is_err(), error.is_some());
            Ok(())
        })
    });
}

#[test]
fn a_failure_outlasts_its_cause_and_any_number_of_later_timelines() {
    alone("cost::a_failure_outlasts_its_cause_and_any_number_of_later_timelines", || {
        let (sim, pool, [queue]) = simulated();
        let (done, buffer) = (queue.record()?, queue.alloc(PAGE)?);
        sim.complete_all();
        assert!(done.is_complete()?);
        let [input] = semaphores();
        queue.wait_for(&input.at(1))?;
        let lost = queue.record()?;
        input.fail(fault("unplugged"));
        sim.complete_all();
        assert_failed(lost.is_complete(), "unplugged");
        drop(queue);
        for later in 0..600 {
            if later == 255 {
                assert_failed(lost.synchronize(patience()), "unplugged");
            }
            let error = (later % 2 == 0 || later < 255).then(|| fault("another"));
            let queue = pool.queue_on(Arc::new(Finished(error)))?;
            assert_ne!(queue.record()?.point().timeline(), lost.point().timeline());
        }
        assert!(done.is_complete()?);
        assert_failed(lost.synchronize(patience()), "no longer kept");
        drop(buffer);
        assert_error(pool.acquire(PAGE, &Frontier::new()), ErrorKind::Quarantined, "");
        Ok(())
    });
}

#[test]
fn a_failed_semaphore_that_only_a_queue_waited_for_hands_its_timeline_on() {
    alone("cost::a_failed_semaphore_that_only_a_queue_waited_for_hands_its_timeline_on", || {
        let pool = Pool::builder(&Device::host()).budget(PAGE).build()?;
        let (mut timelines, mut given_out) = (std::collections::HashSet::new(), Vec::new());
        for job in 0..2000 {
            let (queue, [input]) = (pool.queue()?, semaphores());
            timelines.insert(input.at(0).point().timeline());
            queue.wait_for(&input.at(1))?;
            if job % 1000 == 0 {
                let (frontier, own) = (queue.frontier(), queue.now());
                given_out.extend(frontier.points().iter().copied().filter(|&point| point != own));
            }
            input.fail(fault("lost"));
            assert_failed(queue.synchronize(patience()), "lost");
        }
        assert!(timelines.len() <= 260, "{}", timelines.len());
        // Those that the caller has seen are lost for good.
        let halves = [(); 2].map(|()| pool.allocate(PAGE / 2, &Frontier::new()).unwrap());
        assert_eq!(given_out.len(), 2);
        halves.into_iter().zip(given_out).for_each(|(half, point)| half.release(point));
        assert_eq!(pool.stats().quarantined_bytes, PAGE);
        Ok(())
    });
}

#[test]
fn a_queue_remembers_few_of_the_timelines_that_have_gone_while_the_device_lags() -> Result<()> {
    let (_sim, pool, [producer, consumer]) = simulated();
    let ([kept, gate], mut latest) = (semaphores(), Frontier::new());
    producer.signal(&kept.at(1))?;
    consumer.wait_for(&kept.at(1))?;
    // A gate whose handle has gone: its signal is an import, which only the user can bring about.
    let (unset, behind) = (super::descriptors::event(), gate.at(1));
    gate.import_fd(1, &unset)?;
    consumer.wait_for(&behind)?;
    drop(gate);
    for job in 0..1000 {
        let (queue, [semaphore]) = (pool.queue()?, semaphores());
        queue.signal(&semaphore.at(1))?;
        consumer.wait_for(&semaphore.at(1))?;
        assert!(consumer.frontier().points().len() <= 38);
        if job >= 990 {
            latest.insert(semaphore.at(1).point());
        }
    }
    latest.join(&[kept.at(1).point(), behind.point()].into_iter().collect());
    assert!(consumer.frontier().dominates(&latest));
    Ok(())
}

/// A queue's bins take over 8 KiB. `sim` keeps far less of each stream.
#[test]
fn a_failed_queue_hands_its_bins_on() -> Result<()> {
    let (sim, pool, []) = simulated();
    let before = allocations::held();
    for _ in 0..500 {
        let queue = pool.queue()?;
        drop(queue.alloc(256)?);
        let done = queue.record()?;
        sim.complete_all();
        done.synchronize(patience())?;
        sim.fail(queue.stream(), fault("lost"));
        assert!(queue.synchronize(patience()).is_err());
        sim.take_log();
    }
    let grown = allocations::held() - before;
    assert!(grown < 500 * 2048, "{grown} bytes");
    Ok(())
}
