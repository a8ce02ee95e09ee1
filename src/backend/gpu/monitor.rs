//! The thread that tells the host when markers complete or fail.
//!
//! It sleeps between queries, because nothing that a driver offers will do. A host function does
//! not run after a fault, and would need a second stream to wait on, which can share a hardware
//! queue with the user's and hold it up. Waiting in the driver has no time-out, takes a thread for
//! each stream, and by default spins.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, mem};

use crate::backend::stream::tell;
use crate::backend::{Completion, Marker};
use crate::sync::dispatcher;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU64, Mutex};
use crate::{Deadline, Notification, Os, Platform, Result};

/// The pause is this fraction of the time since anything happened, so a wake-up is late by about
/// 6% of the wait. It stays within these bounds, in nanoseconds.
const FRACTION: u64 = 16;
const SHORTEST_PAUSE: u64 = 50_000;
const LONGEST_PAUSE: u64 = 10_000_000;
/// How long it keeps its thread with nothing to watch, so that a loop of waits does not start one for
/// each.
const LINGER: u64 = 1_000_000_000;

/// Takes one of the dispatcher's threads while there is something to watch.
#[derive(Default)]
pub struct Monitor(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Notification<Os>,
}

#[derive(Default)]
struct State {
    arrivals: Vec<(Place, Watch)>,
    started: bool,
    dropped: bool,
}

/// Markers of one stream complete in order, so only the first needs a query.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub stream: u64,
    pub order: u64,
}

impl Place {
    /// An id that no other stream has.
    pub fn new_stream() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_add(1, Relaxed)
    }
}

struct Watch {
    marker: Arc<dyn Marker>,
    done: Completion,
}

impl Monitor {
    pub fn watch(&self, place: Place, marker: Arc<dyn Marker>, done: Completion) {
        let mut state = self.0.state.lock();
        if !state.started {
            let shared = self.0.clone();
            if let Err(error) = dispatcher::spawn(move || shared.run()) {
                drop(state);
                return done(Err(error));
            }
            state.started = true;
        }
        state.arrivals.push((place, Watch { marker, done }));
        drop(state);
        self.0.changed.signal();
    }
}

impl Shared {
    fn run(&self) {
        let mut streams = BTreeMap::<u64, BTreeMap<u64, Vec<Watch>>>::new();
        let mut last_news = 0;
        loop {
            let token = self.changed.begin_observe();
            let (arrivals, dropped) = {
                let mut state = self.state.lock();
                (mem::take(&mut state.arrivals), state.dropped)
            };
            let mut news = !arrivals.is_empty();
            for (Place { stream, order }, watch) in arrivals {
                streams.entry(stream).or_default().entry(order).or_default().push(watch);
            }
            streams.retain(|_, watches| {
                news |= poll(watches);
                !watches.is_empty()
            });
            let now = Os::now();
            last_news = if news { now } else { last_news };
            let deadline = if !streams.is_empty() {
                let pause = (now - last_news) / FRACTION;
                Deadline::at(now + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
            } else if !dropped && now < last_news + LINGER {
                Deadline::at(last_news + LINGER)
            } else {
                let mut state = self.state.lock();
                state.started = !state.arrivals.is_empty();
                if !state.started {
                    return;
                }
                Deadline::NOW
            };
            self.changed.wait_for_token(token, deadline);
        }
    }
}

/// Tells those whose markers have ended, and returns whether there were any.
fn poll(watches: &mut BTreeMap<u64, Vec<Watch>>) -> bool {
    let before = watches.len();
    while let Some(first) = watches.first_entry() {
        match first.get()[0].marker.query() {
            Ok(false) => break,
            ended => first.remove().into_iter().for_each(|watch| watch.end(ended.clone())),
        }
    }
    watches.len() != before
}

impl Watch {
    fn end(self, outcome: Result<bool>) {
        // The marker goes first, so that whoever is told may record it again.
        drop(self.marker);
        tell(self.done, outcome.map(drop));
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.0.state.lock().dropped = true;
        self.0.changed.signal();
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
