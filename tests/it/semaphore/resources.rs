//! The threads, descriptors and timelines that semaphores take. Each test has a process to itself.

use std::process::Command;
use std::{env, fs, thread};

use fencepool::Timepoints;
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal::SIGPIPE, signal};

use super::descriptors::{event, poll, set};
use super::*;

/// Runs `test` in a new process, or here if this is that process.
pub fn alone(name: &str, test: fn() -> Result<()>) {
    if env::var_os("FENCEPOOL_TEST_ALONE").is_some() {
        return test().unwrap();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", &format!("semaphore::{name}")]);
    let output = child.env("FENCEPOOL_TEST_ALONE", "").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{}\n{report}", output.status);
}

fn count(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

pub fn threads() -> usize {
    count("/proc/self/task")
}

fn descriptors() -> usize {
    count("/proc/self/fd")
}

fn has_thread(name: &str) -> bool {
    let mut tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks.any(|task| fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim() == name))
}

#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    woken(|deadline| {
        while !holds() && !has_passed(deadline) {
            thread::sleep(MOMENT / 5);
        }
    });
}

#[test]
fn only_deadlines_and_imports_that_are_pending_start_a_thread() {
    alone("resources::only_deadlines_and_imports_that_are_pending_start_a_thread", || {
        let ([semaphore], before, event) = (semaphores(), threads(), event());
        let (reached, beyond) = (semaphore.at(0), semaphore.at(2));
        let _told = (listen(&beyond, Deadline::NEVER), listen(&beyond, Deadline::NOW));
        let (tell, told) = channel();
        reached.on_reached(patience(), move |_| tell.send(threads()).unwrap())?;
        assert_eq!(told.try_recv(), Ok(before));
        let (_fd, mut wait) = (beyond.export_fd()?, beyond.clone().into_future());
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(std::pin::Pin::new(&mut wait).poll(&mut context).is_pending());
        assert_timed_out(beyond.begin_wait(a_moment()).block());
        assert_timed_out(Timepoints::from([beyond]).wait_all(a_moment()));
        set(&event);
        semaphore.import_fd(1, event)?;
        assert_eq!(threads(), before);
        Ok(())
    });
}

#[test]
fn the_timer_runs_only_while_there_is_a_deadline() {
    alone("resources::the_timer_runs_only_while_there_is_a_deadline", || {
        let ([semaphore], before, far) = (semaphores(), threads(), Deadline::after(10 * PATIENCE));
        for value in 1..=2 {
            let cancelled = semaphore.at(9).on_reached(far, drop)?;
            semaphore.at(value).on_reached(far, drop)?;
            assert_eq!(threads(), before + 1);
            eventually(|| has_thread("fencepool"));
            semaphore.signal(value)?;
            assert!(cancelled.cancel());
            eventually(|| threads() == before);
        }
        Ok(())
    });
}

#[test]
fn the_watcher_runs_only_while_there_is_an_import() {
    alone("resources::the_watcher_runs_only_while_there_is_an_import", || {
        let endings: [fn(Semaphore, &_) -> Option<Semaphore>; 3] = [
            |_, _| None,
            |semaphore, _| Some(semaphore).inspect(|it| it.fail(fault("lost"))),
            |semaphore, event| Some(semaphore).inspect(|_| set(event)),
        ];
        for end in endings {
            let ([semaphore], event) = (semaphores(), event());
            let before = (threads(), descriptors());
            (1..=3).try_for_each(|value| semaphore.import_fd(value, &event))?;
            assert_eq!(threads(), before.0 + 1);
            eventually(|| has_thread("fencepool"));
            let _kept = end(semaphore, &event);
            eventually(|| (threads(), descriptors()) == before);
        }
        Ok(())
    });
}

#[test]
fn exports_that_were_closed_do_not_pile_up() {
    alone("resources::exports_that_were_closed_do_not_pile_up", || {
        // SAFETY: it installs no handler. C programs have this disposition.
        unsafe { signal(SIGPIPE, SigHandler::SigDfl) }.unwrap();
        let ([semaphore], before) = (semaphores(), descriptors());
        let open = (0..20).map(|_| semaphore.at(1).export_fd()).collect::<Result<Vec<_>>>()?;
        for _ in 0..200 {
            drop(semaphore.at(1).export_fd()?);
            assert!(descriptors() <= before + 3 * open.len());
        }
        assert!(open.iter().all(|fd| poll(fd, Duration::ZERO).is_empty()));
        semaphore.signal(1)?;
        assert_eq!(descriptors(), before + open.len());
        Ok(())
    });
}

#[test]
fn running_out_of_descriptors_is_an_error_that_changes_nothing() {
    alone("resources::running_out_of_descriptors_is_an_error_that_changes_nothing", || {
        let ([semaphore], event) = (semaphores(), event());
        setrlimit(RLIMIT_NOFILE, 32, getrlimit(RLIMIT_NOFILE).unwrap().1).unwrap();
        let mut taken: Vec<_> = std::iter::from_fn(|| event.try_clone().ok()).collect();
        assert_error(semaphore.at(1).export_fd(), ErrorKind::OutOfMemory, "Too many open files");
        // An import takes one, and the watcher two.
        for _ in 0..3 {
            assert_error(semaphore.import_fd(1, &event), ErrorKind::OutOfMemory, "Too many");
            taken.pop();
        }
        semaphore.import_fd(1, &event)?;
        set(&event);
        semaphore.at(1).wait(patience())
    });
}

#[test]
fn a_timeline_is_handed_on_only_when_no_point_can_be_misread() {
    alone("resources::a_timeline_is_handed_on_only_when_no_point_can_be_misread", || {
        let timeline = |semaphore: &Semaphore| semaphore.at(0).point().timeline();
        let is_handed_on = |live: fn(&Semaphore)| {
            let [semaphore] = semaphores();
            let old = timeline(&semaphore);
            live(&semaphore);
            drop(semaphore);
            old == timeline(&Semaphore::new(0).unwrap())
        };
        assert!(is_handed_on(|it| drop((it.at(9).point(), it.signal(9)))));
        assert!(is_handed_on(|it| drop(listen(&it.at(1), Deadline::NEVER))));
        assert!(is_handed_on(|it| it.fail(fault("lost"))));
        assert!(!is_handed_on(|it| _ = it.at(1).point()));
        assert!(is_handed_on(|it| it.signal((1 << 48) - 1).unwrap()));
        assert!(!is_handed_on(|it| it.signal(1).unwrap()));
        Ok(())
    });
}
