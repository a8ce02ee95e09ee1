//! Sleep and wake: a pool gives its pages back, and its buffers keep their addresses.
//!
//! A sleep takes these steps, and until the last an error leaves the pool awake.
//!
//! 1. It shuts the [door](super::door), and waits until nothing touches the memory. Requests are
//!    still served, since a parked queue cannot finish without its own.
//! 2. It refuses requests, so that no page is committed or moved any more.
//! 3. It waits for the free memory, and trims. What is left is mapped in one place each.
//! 4. It saves those pages, if it is to keep them, and gives them back: see [`roll`](super::roll).

use std::collections::BTreeMap;

use super::backing::Backing;
use super::budget::Ledger;
use super::{ASLEEP, Core, Pool};
use crate::sync::Os;
use crate::sync::shim::Ordering::Relaxed;
use crate::tuning::DRIVER_RETRY;
use crate::{Deadline, Error, ErrorKind, Result};

/// What becomes of a pool's bytes while it [sleeps](Pool::sleep).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They wait in host memory, which no budget counts, and come back with the wake.
    Keep,
    /// They are lost. After the wake, every byte that slept is 0.
    Discard,
}

impl Pool {
    /// Gives the pool's pages back to the device. Its buffers keep their addresses, so graphs and
    /// pointers are valid again after [`wake`](Self::wake).
    ///
    /// It first waits for the work so far of the pool's queues, and of others that use its buffers.
    /// From the start of that until the wake, using a buffer or launching a graph that has one is an
    /// [`Invalid`](ErrorKind::Invalid) error. So is a request to the sleeping pool, even one that was
    /// already blocked. Buffers may be dropped at any time. Raw pointers are not checked.
    ///
    /// A slab cannot keep its address without its memory, so those in use stay, with their bytes.
    /// A pool that sleeps already only gives back what an error has left it with.
    ///
    /// ```
    /// # #[cfg(unix)] {
    /// use fencepool::{Contents, Deadline, Device, Pool};
    ///
    /// let pool = Pool::builder(&Device::host()).build()?;
    /// let queue = pool.queue()?;
    /// let weights = queue.alloc(4 << 20)?;
    /// queue.submit([&weights], |[bytes]| bytes.fill(7))?;
    /// pool.sleep(Contents::Keep, Deadline::NEVER)?;
    /// assert_eq!(pool.stats().committed_bytes, 0);
    /// pool.wake(Deadline::NEVER)?;
    /// assert_eq!(weights.read_bytes(Deadline::NEVER, |bytes| bytes[0])?, 7);
    /// # }
    /// # Ok::<(), fencepool::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// These leave the pool awake: [`TimedOut`](ErrorKind::TimedOut) if work, a capture or the host's
    /// access to a buffer outlasts the deadline; the error of a queue that has failed, or
    /// [`Quarantined`](ErrorKind::Quarantined), since failed work may never stop;
    /// [`OutOfMemory`](ErrorKind::OutOfMemory) if the host has no room for the bytes;
    /// [`Unsupported`](ErrorKind::Unsupported) if no member grows by pages;
    /// [`Closed`](ErrorKind::Closed). [`Invalid`](ErrorKind::Invalid) during another thread's sleep
    /// or wake, and for the typed buffers that [`sleep_unchecked`](Self::sleep_unchecked) describes.
    /// After an error of the driver, ask [`is_asleep`](Self::is_asleep).
    pub fn sleep(&self, contents: Contents, deadline: Deadline) -> Result<()> {
        self.sleep_with(contents, true, deadline)
    }

    /// The same, where [`sleep`](Self::sleep) refuses because of a typed CUDA buffer. It does so in
    /// two cases, in which it cannot tell whether a sleep is safe.
    ///
    /// - cudarc has had the buffer's address since `end_uses` was last called on the whole buffer.
    ///   cudarc does not say when it has enqueued the work for an address.
    /// - The contents are to be discarded, and the buffer is not from `alloc_zeros` or
    ///   `alloc_growable`, so zeros may not be valid elements. That lasts while a graph reads it.
    ///
    /// # Errors
    ///
    /// The others of `sleep`.
    ///
    /// # Safety
    ///
    /// No thread is passing one of the pool's typed buffers to cudarc, and an address that was taken
    /// from one earlier is not used until the wake. After [`Discard`](Contents::Discard), nothing
    /// reads an element before it is written, unless zeros are valid there.
    pub unsafe fn sleep_unchecked(&self, contents: Contents, deadline: Deadline) -> Result<()> {
        self.sleep_with(contents, false, deadline)
    }

    fn sleep_with(&self, contents: Contents, is_checked: bool, deadline: Deadline) -> Result<()> {
        let core = &*self.core;
        let _turn = core.take_turn()?;
        if !self.is_asleep() {
            core.fall_asleep(contents, is_checked, deadline).inspect_err(|_| core.resume())?;
        }
        core.give_back_spent(&mut core.budget.ledger())
    }

    /// Takes memory again for the buffers that are still alive, at their old addresses. The budget
    /// has kept room for it. If the device has none, it takes the idle memory of the device's other
    /// pools, and then waits, holding nothing. On a pool that is awake it does nothing.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) if the device stays full, [`Closed`](ErrorKind::Closed), or
    /// the driver's. The pool then sleeps on with its contents, and this can be called again.
    /// [`Invalid`](ErrorKind::Invalid) during another thread's sleep or wake.
    pub fn wake(&self, deadline: Deadline) -> Result<()> {
        let core = &*self.core;
        let (_turn, mut pause) = (core.take_turn()?, DRIVER_RETRY[0]);
        while self.is_asleep() {
            let is_last = deadline.has_passed::<Os>();
            match core.try_to_wake() {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                ended => return ended,
            }
            if core.take_from_other_pools() {
                continue;
            }
            if is_last {
                let bytes = core.budget.ledger().asleep;
                let text = format!("timed out: the device has no room to wake {bytes} bytes");
                return Err(Error::new(ErrorKind::TimedOut, text));
            }
            // Others free the device's memory with no notice.
            let again = deadline.min(Deadline::after(pause));
            core.notification.wait_until(again, || core.check_not_closed().err());
            pause = DRIVER_RETRY[1].min(2 * pause);
        }
        Ok(())
    }

    /// Whether it needs a [`wake`](Self::wake).
    pub fn is_asleep(&self) -> bool {
        self.core.state.load(Relaxed) & ASLEEP != 0
    }
}

/// The right to put a pool to sleep or wake it. A second caller does not wait for it, since it
/// could not keep its own deadline.
struct Turn<'a>(&'a Core);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.is_changing.lock() = false;
    }
}

impl Core {
    fn take_turn(&self) -> Result<Turn<'_>> {
        self.check_not_closed()?;
        match std::mem::replace(&mut *self.is_changing.lock(), true) {
            true => Err(Error::invalid("another thread is putting the pool to sleep or waking it")),
            false => Ok(Turn(self)),
        }
    }

    fn backings(&self) -> impl Iterator<Item = &Backing> {
        self.shards().map(|shard| &shard.backing)
    }

    /// All but the giving back.
    fn fall_asleep(&self, contents: Contents, is_checked: bool, deadline: Deadline) -> Result<()> {
        if !self.backings().any(Backing::can_sleep) {
            let text = "only a heap that grows by pages can sleep, and the pool has none";
            return Err(Error::fixed(ErrorKind::Unsupported, text));
        }
        self.door.shut(is_checked.then_some(contents))?;
        self.door.wait_until_still(deadline)?;
        self.state.fetch_or(ASLEEP, Relaxed);
        self.notification.signal();
        let ended = self.notification.wait_until(deadline, || {
            let mut ledger = self.budget.ledger();
            let (pending, trimmed) = self.trim(&mut ledger, 0);
            if trimmed.is_err() || pending.is_empty() {
                return Some(trimmed.and_then(|()| self.save_and_spend(contents)));
            }
            drop(ledger);
            self.arm(&pending);
            None
        });
        let text = "the pool cannot sleep before the work on its free memory has finished";
        ended.unwrap_or(Err(Error::fixed(ErrorKind::TimedOut, text)))
    }

    /// Under the ledger, once nothing touches the memory.
    fn save_and_spend(&self, contents: Contents) -> Result<()> {
        if self.survey().totals.quarantined != 0 {
            let text = "the pool cannot sleep, since it has memory in quarantine";
            return Err(Error::fixed(ErrorKind::Quarantined, text));
        }
        let save = |backing: &Backing| match contents {
            // SAFETY: the door is shut, and all work has completed.
            Contents::Keep => unsafe { backing.save() },
            Contents::Discard => Ok(BTreeMap::new()),
        };
        let saved = self.backings().map(save).collect::<Result<Vec<_>>>()?;
        // SAFETY: from here on, only a wake that has succeeded opens the door.
        self.backings().zip(saved).for_each(|(backing, saved)| unsafe { backing.spend(saved) });
        Ok(())
    }

    /// An error in one shard does not spare the others.
    fn give_back_spent(&self, ledger: &mut Ledger) -> Result<()> {
        self.backings().map(|backing| backing.give_back_spent(ledger)).fold(Ok(()), Result::and)
    }

    /// Takes all of the pages or none, so that two pools which wake cannot each hold half.
    fn try_to_wake(&self) -> Result<()> {
        let ledger = &mut *self.budget.ledger();
        self.check_not_closed()?;
        self.trim(ledger, 0).1?;
        self.give_back_spent(ledger)?;
        let taken = self.backings().try_for_each(|backing| backing.take_again(ledger));
        // SAFETY: no page was spent before those were taken.
        let restore = |()| self.backings().try_for_each(|backing| unsafe { backing.restore() });
        taken.and_then(restore).inspect_err(|_| _ = self.give_back_spent(ledger))?;
        self.backings().for_each(Backing::finish_waking);
        self.resume();
        Ok(())
    }

    /// Returns whether they gave any.
    fn take_from_other_pools(&self) -> bool {
        let bytes = self.budget.ledger().asleep;
        let others = self.device.pools().into_iter().filter(|it| !std::ptr::eq(&**it, self));
        let given = others.flat_map(|other| {
            let kinds = self.routes.iter().filter(|route| route.shards[0].backing.can_sleep());
            kinds.map(move |route| other.spare(route.properties(), bytes))
        });
        given.sum::<u64>() != 0
    }

    /// The door first, so that whoever is given a buffer can use it.
    fn resume(&self) {
        self.door.open();
        self.state.fetch_and(!ASLEEP, Relaxed);
        self.notification.signal();
    }
}
