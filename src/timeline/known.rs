//! What a queue is known to be ordered after.

use std::sync::{Arc, Weak};

use super::{Frontier, Table};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU32, Mutex};
use crate::sync::{Notification, Os};

/// It has a lock of its own, so that an allocation does not wait for the queue's driver calls.
#[derive(Default)]
pub struct Known {
    state: Mutex<State>,
    /// Counts the growths. It is only a hint that the frontier is worth reading again.
    waits: AtomicU32,
}

#[derive(Default)]
struct State {
    frontier: Frontier,
    /// The pools in which a request of this queue waits. Each is signalled once.
    watchers: Vec<Weak<Notification<Os>>>,
}

impl Known {
    #[inline]
    pub fn read<R>(&self, read: impl FnOnce(&Frontier) -> R) -> R {
        read(&self.state.lock().frontier)
    }

    #[inline(always)]
    pub fn waits(&self) -> u32 {
        self.waits.load(Relaxed)
    }

    pub fn get(&self) -> Frontier {
        self.read(Frontier::clone)
    }

    /// The frontier, whose next growth signals `watcher`.
    pub fn watch(&self, watcher: &Arc<Notification<Os>>) -> Frontier {
        let mut state = self.state.lock();
        state
            .watchers
            .retain(|other| other.strong_count() > 0 && other.as_ptr() != &raw const **watcher);
        state.watchers.push(Arc::downgrade(watcher));
        state.frontier.clone()
    }

    /// A request that is blocked on this queue may then dominate what it needs (promise 4).
    pub fn grow(&self, join: impl FnOnce(&mut Frontier)) {
        let mut state = self.state.lock();
        join(&mut state.frontier);
        Table::condense(&mut state.frontier);
        self.waits.store(self.waits().wrapping_add(1), Relaxed);
        state.watchers.drain(..).filter_map(|it| it.upgrade()).for_each(|it| it.signal());
    }
}
