//! A typed buffer's uses: those that run, and those in each capture that is under way.
//!
//! A captured use is ordered only after others in its graph. Each launch declares it again, as one
//! that runs.

use std::sync::{Arc, Weak};

use super::home::HomeRef;
use super::lent::Lent;
use crate::pool::Veto;
use crate::queue::capture::Session;
use crate::queue::conflicts::{Access, Bytes, Clock, Order, overlap};
use crate::timeline::Table;
use crate::{Error, Frontier, Point, Queue, Result};

#[derive(Debug)]
pub struct Uses {
    pub order: Order,
    /// Every stream that has recorded an event for it. Their events are borrowed from here.
    pub lent: Vec<Arc<Lent>>,
    captures: Vec<InCapture>,
    /// Keeps its bytes from being discarded, if its elements may not be valid as zeros.
    pub contents: Option<Veto>,
    /// Last, because the home queue has to outlast the references in `lent`.
    _home: Arc<HomeRef>,
}

#[derive(Debug)]
struct InCapture {
    session: Weak<Session>,
    order: Order,
    /// What each launch will declare.
    declared: Vec<(Bytes, Access)>,
}

impl Clock for Session {
    fn until_now(&self, since: Point) -> Point {
        Self::until_now(self, since)
    }

    fn is_complete(&self, _: Point) -> bool {
        false
    }
}

impl Uses {
    pub fn new(order: Order, home: &Arc<HomeRef>) -> Self {
        Self { order, lent: Vec::new(), captures: Vec::new(), contents: None, _home: home.clone() }
    }

    /// Orders the later work of `queue`, which may be in `session`, after the uses that conflict with
    /// this one. Returns whether it is news to the graph.
    pub fn declare(
        &mut self,
        (queue, session): (&Queue, Option<&Arc<Session>>),
        bytes: &Bytes,
        access: Access,
    ) -> Result<bool> {
        self.captures.retain(|it| it.session.strong_count() > 0);
        let is_ours = |it: &InCapture| session.map(Arc::as_ptr) == Some(it.session.as_ptr());
        let mut others = self.captures.iter().filter(|it| !is_ours(it)).flat_map(|it| &it.declared);
        if others.any(|(other, theirs)| overlap(other, bytes) && theirs.conflicts_with(access)) {
            return Err(Error::invalid(
                "the buffer is in a capture that this stream is not in: use it after the capture, \
                 or bring this stream's queue in with `join`",
            ));
        }
        let Some(session) = session else {
            return self.order.declare_on(queue, bytes, access).map(|()| false);
        };
        let at = self.captures.iter().position(is_ours).unwrap_or_else(|| {
            let (order, declared) = Default::default();
            self.captures.push(InCapture { session: Arc::downgrade(session), order, declared });
            self.captures.len() - 1
        });
        let InCapture { order, declared, .. } = &mut self.captures[at];
        let now = (session.now(queue)?, &**session);
        order.declare((bytes, access), now, |end| session.follow(queue, end))?;
        let covers = |(old, was): &(Bytes, Access)| {
            *was >= access && old.start <= bytes.start && bytes.end <= old.end
        };
        let is_news = !declared.iter().any(covers);
        declared.extend(is_news.then(|| (bytes.clone(), access)));
        Ok(is_news)
    }

    /// Ends every use of `bytes`, of which the caller has the only borrow. Returns the ends of those
    /// that run.
    pub fn end(&mut self, bytes: &Bytes) -> Frontier {
        for capture in &mut self.captures {
            if let Some(session) = capture.session.upgrade() {
                capture.order.end(bytes, Access::Write, &*session);
            }
        }
        self.order.end(bytes, Access::Write, &Table)
    }
}
