//! A timepoint as a file descriptor: one end of a socket pair, whose other end is a waiter.
//!
//! A byte lies unread at the waiter's end from the start. Closing a socket with unread data resets
//! its peer, so the descriptor reports an error however the waiter goes, even with its process,
//! unless it first takes that byte and answers.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustix::event::PollFlags;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};

use super::import::{os_error, readiness};
use super::shared::{Key, Shared};
use super::{Compatibility, Role, Timepoint, Waiter};
use crate::Result;
use crate::sync::shim::{Mutex, global};

/// So few exports are not worth a sweep.
const FEW: usize = 16;

struct Export {
    end: Weak<OwnedFd>,
    shared: Weak<Shared>,
    key: Key,
}

// The exports that may be waiting, and how many the last sweep left. It is the process's, as the
// limit on descriptors is: an export of one semaphore gives back those of another.
global!(EXPORTS: Mutex<(Vec<Export>, usize)> = Mutex::default());

impl Timepoint {
    /// A descriptor that becomes readable when the wait for this timepoint ends, for `poll`, `epoll`,
    /// tokio's `AsyncFd` or another process. Linux only.
    ///
    /// If the value was reached, it has one byte to read, and stays readable. If the semaphore
    /// failed, or this process ended first, it also reports `POLLERR` and has no byte;
    /// [`is_reached`](Self::is_reached) gives the cause. It is non-blocking and close-on-exec, needs
    /// no thread, and may be closed at any time.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) without [`HOST_WAIT`](Compatibility::HOST_WAIT), or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the process has no descriptors left.
    pub fn export_fd(&self) -> Result<OwnedFd> {
        self.shared.compatibility.require(Compatibility::HOST_WAIT)?;
        sweep();
        let flags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
        let (theirs, ours) = socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)
            .and_then(|ends| send(&ends.0, &[0], SendFlags::NOSIGNAL).map(|_| ends))
            .map_err(|errno| os_error("cannot make a file descriptor", errno))?;
        let ours = Arc::new(ours);
        let end = Arc::downgrade(&ours);
        let waiter = Waiter::new(Role::Wake, move |outcome| {
            if outcome.is_ok() {
                // These fail only if nobody listens any more.
                _ = rustix::io::read(&ours, &mut [0]);
                _ = send(&ours, &[1], SendFlags::NOSIGNAL);
            }
        });
        self.shared.poll();
        if let Some(key) = self.shared.register(self.value, waiter) {
            EXPORTS.lock().0.push(Export { end, shared: Arc::downgrade(&self.shared), key });
        }
        Ok(theirs)
    }
}

/// Gives up the waiters whose descriptors have been closed, each time that the exports have doubled.
fn sweep() {
    let mut exports = EXPORTS.lock();
    let (all, left) = &mut *exports;
    if all.len() < FEW.max(2 * *left) {
        return;
    }
    let is_closed = |end: Arc<OwnedFd>| readiness(&end).is_ok_and(|it| it.contains(PollFlags::HUP));
    let over: Vec<_> = all.extract_if(.., |it| it.end.upgrade().is_none_or(is_closed)).collect();
    *left = all.len();
    drop(exports);
    for Export { shared, key, .. } in over {
        drop(shared.upgrade().and_then(|shared| shared.withdraw(key)));
    }
}
