//! What the handles of one buffer share: its reservation, and who uses it.

use crate::pool::{Lease, Part};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, Mutex, MutexGuard};
use crate::timeline::{Frontier, Point, Slot, Table};

pub struct Shared {
    lease: Lease,
    birth: Point,
    home: &'static Slot,
    /// A handle was dropped, which is a free on the home queue. Not under the lock, since a drop
    /// must not wait; the reference count carries it to the last handle.
    freed_at_home: AtomicBool,
    uses: Mutex<Uses>,
}

pub struct Uses {
    /// Queues that may touch the buffer until it is freed, each with an epoch of its own.
    users: Frontier,
    /// The death frontier so far. It names every user and the home queue, so that completing it
    /// needs no room (promise 6).
    death: Frontier,
    /// The last closure that was given the bytes. Each is ordered after the one before.
    pub last_access: Point,
    /// The CPU has the bytes, or is waiting for them.
    pub borrowed: bool,
}

impl Uses {
    pub fn add_user(&mut self, now: Point) {
        self.users.insert(now);
        self.death.insert(now);
    }
}

impl Shared {
    /// # Safety
    ///
    /// Nothing else releases the lease.
    pub(super) unsafe fn new(lease: Lease, birth: Point, home: &'static Slot) -> Self {
        let uses = Uses {
            users: Frontier::new(),
            death: birth.into(),
            last_access: birth,
            borrowed: false,
        };
        Self { lease, birth, home, freed_at_home: AtomicBool::new(false), uses: Mutex::new(uses) }
    }

    pub fn uses(&self) -> MutexGuard<'_, Uses> {
        self.uses.lock()
    }

    pub(super) fn part(&self) -> Option<&Part> {
        // SAFETY: the lease is released only when this is dropped.
        unsafe { self.lease.part() }
    }

    pub(super) fn dropped_at_home(&self) {
        self.freed_at_home.store(true, Relaxed);
    }

    /// Raises `death` to all that the users have enqueued by now.
    fn until_now(&self, death: &mut Frontier, users: &Frontier, with_home: bool) {
        death.rewrite(|point| {
            let timeline = point.timeline();
            let as_user = match (users.epoch(timeline), Table::slot(timeline)) {
                (since @ 1.., Some(slot)) => slot.until_now(since),
                _ => 0,
            };
            let at_home = with_home && timeline == self.birth.timeline();
            let as_home = if at_home { self.home.until_now(self.birth.epoch()) } else { 0 };
            point.epoch().max(as_user).max(as_home)
        });
    }

    /// Everything so far that may touch the buffer.
    pub(super) fn touched(&self, uses: &Uses) -> Frontier {
        let mut death = uses.death.clone();
        self.until_now(&mut death, &uses.users, true);
        death
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Nobody else can hold the lock.
        let mut uses = self.uses.lock();
        let mut death = std::mem::take(&mut uses.death);
        self.until_now(&mut death, &uses.users, self.freed_at_home.load(Relaxed));
        // SAFETY: this owns the lease.
        unsafe { self.lease.release(death) };
    }
}
