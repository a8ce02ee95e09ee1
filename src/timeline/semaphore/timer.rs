//! The thread that keeps callbacks' deadlines. It runs only while there is one to keep.

use std::collections::BTreeMap;

use crate::sync::shim::{Mutex, global, thread};
use crate::sync::{Deadline, Notification, Os};
use crate::{Error, ErrorKind, Result};

pub type Id = (Deadline, u64);
type Ring = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Alarms {
    /// `None` until the alarm is set.
    all: BTreeMap<Id, Option<Ring>>,
    made: u64,
    running: bool,
}

global!(TIMER: (Mutex<Alarms>, Notification<Os>) = Default::default());

/// A claim on the timer, which dropping gives up. Making it is the step that can fail, so it comes
/// before the waiter that it is set for exists.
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

    /// Has `ring` called at the deadline, unless the alarm is dropped first.
    pub fn set(id: Id, ring: Ring) {
        let mut alarms = TIMER.0.lock();
        let Some(place) = alarms.all.get_mut(&id) else { return };
        *place = Some(ring);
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
        self.all.iter().find(|(_, ring)| ring.is_some()).map(|(&id, _)| id)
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
        let ring = due.and_then(|id| alarms.all.remove(&id)).flatten();
        drop(alarms);
        match ring {
            Some(ring) => ring(),
            None => _ = TIMER.1.wait_for_token(token, next.map_or(Deadline::NEVER, |id| id.0)),
        }
    }
}
