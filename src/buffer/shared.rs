//! What the handles of one buffer share: its memory, and who uses it.

use std::sync::Arc;

use super::{Buffer, External, Transient};
use crate::Access;
use crate::backend::Slab;
use crate::pool::{Allocation, DeviceState, Shard};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, Counted, Mutex, MutexGuard};
use crate::timeline::{Frontier, Point, Slot, Table, Timeline};

pub enum Backing {
    Pooled(Allocation),
    External(Box<External>),
    Transient(Box<Transient>),
    /// The pooled buffers that it lies in.
    #[cfg_attr(not(any(feature = "cuda", feature = "hip")), allow(dead_code))]
    Carved(Arc<[Buffer]>),
}

pub struct Shared {
    pub(super) backing: Backing,
    /// The whole allocation, of which a handle may show a part.
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) birth: Point,
    pub(super) home: &'static Slot,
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
    /// For a transient buffer: room for the death frontier of its handle.
    twin: Option<Frontier>,
    /// For a part: the buffers that it lies in. They claim the room for each use at once (promise 6).
    wholes: Option<Arc<[Buffer]>>,
    /// The last closure that was given the bytes. Each is ordered after the one before.
    pub last_access: Point,
    /// The CPU has the bytes, or is waiting for them.
    pub borrowed: bool,
    pub access: Access,
}

impl Uses {
    pub fn add_user(&mut self, now: Point) {
        self.users.insert(now);
        self.keep_until(now);
        self.wholes().for_each(|mut whole| whole.add_user(now));
    }

    /// Adds one point to the death frontier, and no later work of its timeline.
    pub fn keep_until(&mut self, point: Point) {
        self.death.insert(point);
        self.twin.iter_mut().for_each(|twin| twin.insert(point));
        self.wholes().for_each(|mut whole| whole.keep_until(point));
    }

    fn wholes(&self) -> impl Iterator<Item = MutexGuard<'_, Self>> {
        self.wholes.iter().flat_map(|wholes| &**wholes).map(|whole| whole.shared().uses())
    }

    pub(super) fn users(&self) -> impl Iterator<Item = Timeline> {
        self.users.points().iter().map(|point| point.timeline())
    }
}

impl Shared {
    /// # Safety
    ///
    /// Nothing else releases the backing, which has `len` bytes. `birth` is on `home`, and is ordered
    /// after every earlier use of those bytes.
    pub unsafe fn new(
        backing: Backing,
        (address, len): (u64, u64),
        birth: Point,
        home: &'static Slot,
    ) -> Arc<Self> {
        let uses = Mutex::new(Uses {
            users: Frontier::new(),
            death: birth.into(),
            twin: matches!(backing, Backing::Transient(_)).then(|| birth.into()),
            wholes: if let Backing::Carved(wholes) = &backing {
                Some(wholes.clone())
            } else {
                None
            },
            last_access: birth,
            borrowed: false,
            access: Access::all(),
        });
        let freed_at_home = AtomicBool::new(false);
        Arc::new(Self { backing, address, len, birth, home, freed_at_home, uses })
    }

    pub fn uses(&self) -> MutexGuard<'_, Uses> {
        self.uses.lock()
    }

    pub(super) fn shard(&self) -> Option<&Shard> {
        match &self.backing {
            Backing::Pooled(allocation) => allocation.shard(),
            Backing::Carved(wholes) => wholes.first()?.shared().shard(),
            _ => None,
        }
    }

    pub(super) fn device(&self) -> Option<Arc<DeviceState>> {
        let shard = match &self.backing {
            Backing::External(external) => return external.device.upgrade(),
            Backing::Transient(transient) => transient.cell_shard(),
            Backing::Pooled(_) | Backing::Carved(_) => self.shard(),
        };
        shard.map(|shard| shard.backing.device.clone())
    }

    /// The slab that the allocation lies in, and its offset there. A transient one has a handle.
    pub(super) fn locate(&self) -> Option<(Slab, u64)> {
        match &self.backing {
            Backing::Pooled(_) | Backing::Carved(_) => self.shard()?.backing.locate(self.address),
            Backing::External(external) => Some((external.slab, 0)),
            Backing::Transient(_) => None,
        }
    }

    #[cold]
    pub(super) fn dropped_at_home(this: Counted<Self>) {
        this.freed_at_home.store(true, Relaxed);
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

    /// Gives up a pooled buffer's allocation without releasing it, with its death frontier.
    pub(super) fn dismantle(mut self) -> Option<(Allocation, Frontier)> {
        let death = self.touched(&self.uses());
        match &mut self.backing {
            Backing::Pooled(allocation) => Some((std::mem::take(allocation), death)),
            _ => None,
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Nobody else can hold the lock.
        let mut uses = self.uses.lock();
        let mut death = std::mem::take(&mut uses.death);
        self.until_now(&mut death, &uses.users, self.freed_at_home.load(Relaxed));
        match &mut self.backing {
            Backing::Pooled(allocation) => std::mem::take(allocation).release(death),
            Backing::External(external) => external.release(death),
            Backing::Carved(_) => {}
            Backing::Transient(transient) => {
                let mut twin = uses.twin.take().unwrap_or_default();
                twin.rewrite(|point| death.epoch(point.timeline()));
                transient.release(death, twin);
            }
        }
    }
}
