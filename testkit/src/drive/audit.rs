//! Checks of what a pool answers, of its accounts, and of its wake-ups.

use fencepool::{Deadline, Outcome, Reservation, Stats};

use super::world::World;
use crate::op::{Ask, Manner, Shape};
use crate::oracle::{Lane, Oracle};

/// Tells the oracle of an outcome for `stream`, or the host, and returns its reservation.
pub fn granted<'pool>(
    oracle: &mut Oracle,
    outcome: Outcome<Reservation<'pool>>,
    (ask, size): (Ask, u64),
    stream: Option<Lane>,
) -> Option<Reservation<'pool>> {
    let (fresh, waits, reservation) = match outcome {
        Outcome::Fresh(reservation) => (true, false, reservation),
        Outcome::Reused(reservation) => (false, false, reservation),
        Outcome::NeedsWait(reservation) => (false, true, reservation),
        _ => return None,
    };
    assert!(reservation.size() >= size && (size != 0 || reservation.size() == 0));
    assert!(!waits || ask.allows_wait(), "promise 2: a wait that was not accepted");
    if size != 0 {
        let address = reservation.address();
        let was_used = oracle.grant(address..address + reservation.size(), ask.alignment);
        assert!(!(fresh && was_used), "{reservation:?} is not fresh");
        if !waits {
            oracle.admit(address, stream);
        }
    }
    Some(reservation)
}

/// Promise 8, against the oracle's own sums.
pub fn check_accounts(oracle: &Oracle, stats: &Stats, troubled: bool) {
    assert_eq!((stats.reservations, stats.reserved_bytes), oracle.reserved(), "{stats:?}");
    assert_eq!((stats.committed_bytes, stats.budget), (oracle.committed(), oracle.budget));
    assert_eq!(stats.peak_committed_bytes, oracle.peak);
    let parts = stats.reserved_bytes + stats.free_bytes + stats.quarantined_bytes;
    assert_eq!(parts, stats.committed_bytes, "promise 8: {stats:?}");
    assert!(stats.pending_bytes + stats.quarantined_bytes >= oracle.busy(), "{stats:?}");
    assert!(troubled || stats.quarantined_bytes == 0, "nothing failed, but: {stats:?}");
}

impl World<'_> {
    pub fn audit(&mut self) -> Stats {
        self.check_observer();
        let stats = self.pool.stats();
        self.sync();
        check_accounts(&self.device.oracle, &stats, self.is_troubled());
        // A page stays with the driver until its last mapping has gone.
        let held = self.device.sim.committed_bytes();
        assert!(held == stats.committed_bytes || self.is_troubled(), "the driver holds {held}");
        let doubtful = self.device.oracle.doubtful(self.standing(None));
        assert!(
            stats.quarantined_bytes <= doubtful || self.merged,
            "only {doubtful} bytes are in doubt: {stats:?}"
        );
        let exact = self.settled && !self.is_troubled();
        assert!(!exact || stats.pending_bytes == 0, "{stats:?}");
        stats
    }

    /// The most that can be committed.
    fn limit(&self) -> u64 {
        let driver = if self.setup.driver_limits { self.setup.room() } else { u64::MAX };
        self.device.oracle.budget.unwrap_or(u64::MAX).min(driver)
    }

    /// With nothing live and all work done, the pool serves as much as it may hold. After a
    /// failure, that request is the surest not to fit.
    pub fn check_whole_budget(&mut self) {
        let pages = self.limit().min(self.setup.room()) / self.setup.page();
        if self.setup.shape == Shape::Fixed {
            return;
        }
        let served = self.try_acquire(None, Ask::plain(16 * pages));
        assert!(self.is_troubled() || matches!(served, Ok(true)), "promise 5: {served:?}");
        self.release(None, 0);
    }

    pub fn observe(&mut self, ask: Ask) {
        self.check_observer();
        let (ask, token) = (
            self.aim(Ask { work: None, manner: Manner::AtOnce, ..ask }),
            self.pool.notification().begin_observe(),
        );
        if let Ok(false) = self.try_acquire(None, ask) {
            self.observer = Some((token, ask));
        }
    }

    /// Promise 4: if the observer would still be asleep, its answer has not changed.
    pub fn check_observer(&mut self) {
        let Some((token, ask)) = self.observer.take() else { return };
        if !self.pool.notification().wait_for_token(token, Deadline::NOW) {
            let answer = self.try_acquire(None, ask);
            // Nothing says when a driver that had no room has some again.
            let same = matches!(answer, Ok(false)) || self.device.has_faulted();
            assert!(same, "promise 4: {ask:?} would sleep through {answer:?}");
        }
    }

    pub fn trim(&mut self, bytes: u64) {
        let trimmed = self.pool.trim(bytes);
        self.unless_troubled(trimmed);
        let oracle = &self.device.oracle;
        let enough = oracle.committed() <= bytes.max(oracle.pinned());
        assert!(enough || !self.settled || self.is_troubled(), "a trim left idle memory");
    }

    pub fn reserve(&mut self, bytes: u64) {
        self.device.member = Some(0);
        let reserved = self.pool.reserve(bytes);
        self.sync();
        assert!(reserved.is_err() || self.device.oracle.committed() >= bytes);
    }

    pub fn set_budget(&mut self, bytes: u64) {
        let changed = self.pool.set_budget(bytes).is_ok();
        self.sync();
        let oracle = &self.device.oracle;
        assert!(changed == (oracle.committed() <= bytes) || !changed && self.is_troubled());
        if changed {
            self.device.oracle.budget = Some(bytes);
        }
    }
}
