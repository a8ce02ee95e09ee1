//! The thread that keeps the deadlines of callbacks and futures. It runs only while there is one.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::shared::{Key, Shared, TIMED_OUT};
use crate::sync::shim::{Mutex, global, thread};
use crate::sync::{Deadline, Notification, Os};
use crate::{Error, ErrorKind, Result};

pub type Id = (Deadline, u64);

#[derive(Default)]
struct Alarms {
    /// The waiter that each alarm times out, once it is set.
    all: BTreeMap<Id, Option<(Weak<Shared>, Key)>>,
    made: u64,
    running: bool,
}

global!(TIMER: (Mutex<Alarms>, Notification<Os>) = Default::default());

/// A claim on the timer, which dropping gives up. Making it is the step that can fail, so it comes
/// before the waiter that it is set for exists.
#[derive(Debug)]
pub struct Alarm(Id);

impl Alarm {
    pub fn new(deadline: Deadline) -> Result<Self> {
        let mut alarms = TIMER.0.lock();
        if !alarms.running {
            thread::Builder::new().name("fencepool-timer".into()).spawn(serve).map_err(
                |error| {
                    let cause = format!("cannot start the thread that keeps deadlines: {error}");
                    Error::new(ErrorKind::Failed, cause)
                },
            )?;
            alarms.running = true;
        }
        alarms.made += 1;
        let id = (deadline, alarms.made);
        alarms.all.insert(id, None);
        Ok(Self(id))
    }

    pub fn id(&self) -> Id {
        self.0
    }

    /// Has a waiter timed out at the deadline, unless the alarm is dropped first.
    pub fn set(id: Id, shared: &Arc<Shared>, key: Key) {
        let mut alarms = TIMER.0.lock();
        let Some(place) = alarms.all.get_mut(&id) else { return };
        *place = Some((Arc::downgrade(shared), key));
        let is_next = alarms.next() == Some(id);
        drop(alarms);
        if is_next {
            TIMER.1.signal();
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let mut alarms = TIMER.0.lock();
        let was_last = alarms.all.remove(&self.0).is_some() && alarms.all.is_empty();
        drop(alarms);
        if was_last {
            TIMER.1.signal();
        }
    }
}

impl Alarms {
    fn next(&self) -> Option<Id> {
        self.all.iter().find(|(_, waiter)| waiter.is_some()).map(|(&id, _)| id)
    }
}

fn serve() {
    loop {
        let token = TIMER.1.begin_observe();
        let mut alarms = TIMER.0.lock();
        if alarms.all.is_empty() {
            alarms.running = false;
            return;
        }
        let next = alarms.next();
        let due = next.filter(|(deadline, _)| deadline.has_passed::<Os>());
        let waiter = due.and_then(|id| alarms.all.remove(&id)).flatten();
        drop(alarms);
        match waiter {
            Some((shared, key)) => _ = shared.upgrade().map(|it| it.cut_short(key, TIMED_OUT)),
            None => _ = TIMER.1.wait_for_token(token, next.map_or(Deadline::NEVER, |id| id.0)),
        }
    }
}
