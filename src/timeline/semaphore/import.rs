//! A file descriptor as a signal, and the thread that watches for it.
//!
//! An import belongs to its semaphore's list of submitted signals, and the imports own the watcher
//! between them: one of the dispatcher's threads, in `epoll`. There is one for the process, since a
//! semaphore needs no device. Each event is delivered once, and whoever finds that it came too early
//! asks again.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, fcntl_dupfd_cloexec, ioctl_fionread, retry_on_intr};

use super::{Compatibility, Promise, Semaphore, Shared};
use crate::sync::dispatcher::{self, Job};
use crate::sync::shim::{Mutex, global};
use crate::{Error, ErrorKind, Result};

const ONCE_READABLE: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);
/// The token of the event that stops the thread. The others are descriptors' numbers.
const STOP: u64 = u64::MAX;
const BROKEN: &str = "the file descriptor has an error, or its other end was closed, before it \
                      had anything to read";

impl Semaphore {
    /// Has the semaphore reach `value` when `fd` is readable and the lower signals have taken effect:
    /// an `eventfd`, a sync file, a pipe, a socket, or an [exported](crate::Timepoint::export_fd)
    /// timepoint. If it reports an error or the end of its data instead, the semaphore fails. Linux
    /// only.
    ///
    /// The descriptor is duplicated and never read. Nobody else should read it until the value is
    /// reached. One helper thread watches all imports, and only while there are some.
    ///
    /// # Errors
    ///
    /// The semaphore's error, if it has failed. [`Invalid`](ErrorKind::Invalid) without
    /// [`HOST_SIGNAL`](Compatibility::HOST_SIGNAL), if `value` is not an increase, or if `fd` is
    /// closed, write-only or broken already. [`OutOfMemory`](ErrorKind::OutOfMemory) if the process
    /// has no descriptors or threads left.
    pub fn import_fd(&self, value: u64, fd: impl AsFd) -> Result<()> {
        self.0.compatibility.require(Compatibility::HOST_SIGNAL)?;
        let unusable = |errno| os_error("cannot import the file descriptor", errno);
        let fd = fcntl_dupfd_cloexec(fd, 0).map_err(unusable)?;
        if fcntl_getfl(&fd).map_err(unusable)?.contains(OFlags::WRONLY) {
            return Err(Error::invalid("the file descriptor is write-only, so never readable"));
        }
        let ready = is_ready(&fd).ok_or(Error::invalid(BROKEN))?;
        let watcher = (!ready).then(|| Watcher::add(&fd)).transpose()?;
        let import = Arc::new(Import { fd, watcher });
        self.0.submit(value, &(import.clone() as _), |_| true)?;
        let signal =
            Signal { import: Arc::downgrade(&import), shared: Arc::downgrade(&self.0), value };
        if let Some(watcher) = &import.watcher {
            watcher.0.signals.lock().insert(token(&import.fd), signal.clone());
        }
        signal.check();
        Ok(())
    }
}

pub(super) fn os_error(what: &str, errno: Errno) -> Error {
    match errno {
        Errno::BADF => Error::new(ErrorKind::Invalid, format_args!("{what}: it is closed")),
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOSPC | Errno::AGAIN => {
            Error::new(ErrorKind::OutOfMemory, format_args!("{what}: {errno}"))
        }
        _ => Error::new(ErrorKind::Failed, format_args!("{what}: {errno}")),
    }
}

/// What `poll` says of `fd` now.
pub(super) fn readiness(fd: &OwnedFd) -> Result<PollFlags, Errno> {
    let mut fds = [PollFd::new(fd, PollFlags::IN)];
    retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))?;
    Ok(fds[0].revents())
}

/// `None` if it never will be.
fn is_ready(fd: &OwnedFd) -> Option<bool> {
    let events = readiness(fd).ok()?;
    // The end of a stream is readable too. What cannot count its bytes has no end.
    let has_data = || ioctl_fionread(fd) != Ok(0);
    let ready = events.contains(PollFlags::IN) && !events.contains(PollFlags::ERR) && has_data();
    (ready || events.is_empty()).then_some(ready)
}

fn token(fd: &OwnedFd) -> u64 {
    fd.as_raw_fd() as u64
}

struct Import {
    fd: OwnedFd,
    /// `None` if it was ready from the start.
    watcher: Option<Arc<Watcher>>,
}

impl Promise for Import {
    fn poll(&self) -> Result<bool> {
        let ready = if self.watcher.is_some() { is_ready(&self.fd) } else { Some(true) };
        ready.ok_or(Error::fixed(ErrorKind::Failed, BROKEN))
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(watcher) = &self.watcher {
            // Closing is not enough while the caller has the original.
            _ = epoll::delete(&watcher.0.epoll, &self.fd);
            watcher.0.signals.lock().remove(&token(&self.fd));
        }
    }
}

/// An import that has been submitted.
#[derive(Clone)]
struct Signal {
    import: Weak<Import>,
    shared: Weak<Shared>,
    value: u64,
}

impl Signal {
    /// A report runs callbacks, which must not keep the watcher from the other imports. It does that
    /// itself only if there is no other thread to be had.
    fn check_elsewhere(&self) {
        let signal = self.clone();
        let job = Job::new(move |_| {
            signal.check();
            None
        });
        job.map_or_else(|_| self.check(), Job::post);
    }

    /// Reports it if it has ended, and otherwise asks for the next event.
    fn check(&self) {
        let Some(import) = self.import.upgrade() else { return };
        let outcome = match (import.poll(), &import.watcher) {
            (Ok(false), Some(watcher)) => {
                let data = EventData::new_u64(token(&import.fd));
                match epoll::modify(&watcher.0.epoll, &import.fd, data, ONCE_READABLE) {
                    Ok(()) => return,
                    Err(errno) => Err(unwatchable(errno)),
                }
            }
            (outcome, _) => outcome.map(drop),
        };
        if let Some(shared) = self.shared.upgrade() {
            shared.report(self.value, outcome);
        }
    }
}

fn unwatchable(errno: Errno) -> Error {
    os_error("cannot watch the file descriptor", errno)
}

/// Keeps the thread running.
struct Watcher(Arc<Watched>);

struct Watched {
    epoll: OwnedFd,
    stop: OwnedFd,
    signals: Mutex<HashMap<u64, Signal>>,
}

global!(WATCHER: Mutex<Weak<Watcher>> = Mutex::default());

impl Watcher {
    /// Takes every step that can fail, so that a signal which has been submitted is watched.
    fn add(fd: &OwnedFd) -> Result<Arc<Self>> {
        let mut current = WATCHER.lock();
        let watcher = current.upgrade().map_or_else(Self::start, Ok).map_err(unwatchable)?;
        *current = Arc::downgrade(&watcher);
        drop(current);
        let data = EventData::new_u64(token(fd));
        epoll::add(&watcher.0.epoll, fd, data, ONCE_READABLE).map_err(unwatchable)?;
        Ok(watcher)
    }

    fn start() -> Result<Arc<Self>, Errno> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &stop, EventData::new_u64(STOP), EventFlags::IN)?;
        let watched = Arc::new(Watched { epoll, stop, signals: Mutex::default() });
        let watcher = Arc::new(Self(watched.clone()));
        dispatcher::spawn(move || watched.serve()).map_err(|_| Errno::AGAIN)?;
        Ok(watcher)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        _ = rustix::io::write(&self.0.stop, &1u64.to_ne_bytes());
    }
}

impl Watched {
    fn serve(&self) {
        let mut events = Vec::with_capacity(64);
        loop {
            // On a set that is ours, it fails only when interrupted.
            _ = epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut events), None);
            for token in events.drain(..).map(|event| event.data.u64()) {
                if token == STOP {
                    return;
                }
                let signal = self.signals.lock().get(&token).cloned();
                signal.inspect(Signal::check_elsewhere);
            }
        }
    }
}
