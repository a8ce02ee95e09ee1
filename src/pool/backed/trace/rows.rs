//! Turns what a pool sees into the rows of a trace. A stream is named by its timeline's number.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt::{self, Display};
use std::io::{self, BufWriter, Write};

use super::super::{Requester, Shard};
use super::writer::Guarded;
use crate::range::Claim;
use crate::timeline::{Frontier, Kind, Point, Progress, Table, Timeline};
use crate::{Error, ErrorKind, Result};

/// How many names events take in turn, which bounds the memory of the recorder and of a replay.
const EVENTS: usize = 4096;
/// Room in a note for timelines that have no row yet.
const UNSEEN: usize = 8;

/// With no timeline, it is the host.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Stream(Option<Timeline>);

impl Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(timeline) => timeline.0.fmt(f),
            None => f.write_str("host"),
        }
    }
}

struct Live {
    id: u64,
    stream: Stream,
    birth: Frontier,
}

struct Event {
    /// What a wait names it by: a queue's closed epoch, or a semaphore's value.
    point: Point,
    name: usize,
    stream: Stream,
    /// The number of its row.
    row: u64,
    host_has_waited: bool,
}

pub struct Recorder {
    out: io::Result<BufWriter<Guarded>>,
    rows: u64,
    streams: HashSet<Stream>,
    /// By the address of the shard, and the index in it.
    live: HashMap<(usize, u32), Live>,
    /// The latest, oldest first.
    events: VecDeque<Event>,
}

fn key(shard: &Shard, index: u32) -> (usize, u32) {
    (std::ptr::from_ref(shard).addr(), index)
}

fn open(timeline: Timeline) -> Point {
    timeline.at(Table::slot(timeline).map_or(0, |slot| slot.open()))
}

impl Recorder {
    pub(super) fn new(out: Box<dyn Write + Send>) -> Self {
        let mut out = BufWriter::new(Guarded::new(out));
        let out = writeln!(out, "op,id,size,stream").map(|()| out);
        let (streams, live, events) = Default::default();
        Self { out, rows: 0, streams, live, events }
    }

    pub(super) fn finish(self) -> Result<()> {
        self.out.and_then(|mut out| out.flush()).map_err(|error| {
            Error::new(ErrorKind::Failed, format_args!("cannot write the trace: {error}"))
        })
    }

    fn row(&mut self, op: &str, id: impl Display, size: impl Display, stream: Stream) {
        self.rows += 1;
        self.streams.insert(stream);
        if let Ok(out) = &mut self.out
            && let Err(error) = writeln!(out, "{op},{id},{size},{stream}")
        {
            self.out = Err(error);
        }
    }

    /// A requester that has only a frontier is taken for the queue whose open epoch that names, or
    /// else for its first timeline.
    pub fn alloc(&mut self, shard: &Shard, claim: &Claim, size: u64, who: Requester<'_>) {
        let known = who.known.points();
        let asker = known.iter().find(|&&point| point == open(point.timeline())).or(known.first());
        let stream = Stream(who.queue.or(asker.map(|point| point.timeline())));
        let (id, mut birth) = (self.rows + 1, claim.birth.clone());
        who.queue.into_iter().for_each(|queue| birth.insert(open(queue)));
        shard.mark(claim.index, self.streams.len() + birth.points().len() + UNSEEN);
        self.live.insert(key(shard, claim.index), Live { id, stream, birth });
        self.row("alloc", id, size, stream);
    }

    /// The format makes no difference between the stream of a free and those of the uses before it.
    pub(super) fn frees(&mut self, shard: &Shard) {
        shard.read_notes(|index, death| {
            let Some(Live { id, stream, birth }) = self.live.remove(&key(shard, index)) else {
                return;
            };
            // What is left of the birth is implied by the allocation's row.
            let users = death.iter().filter(|noted| {
                noted.was_open || noted.point.epoch() > birth.epoch(noted.point.timeline())
            });
            let mut users: Vec<_> = users.map(|it| Stream(Some(it.point.timeline()))).collect();
            users.sort_by_key(|&user| user == stream);
            let last = users.pop().unwrap_or(stream);
            users.into_iter().for_each(|user| self.row("use", id, "", user));
            self.row("free", id, "", last);
        });
    }

    /// `point` stands for the work that `queue` has by now.
    pub fn record(&mut self, queue: Timeline, point: Point) {
        let oldest = (self.events.len() == EVENTS).then(|| self.events.pop_front()).flatten();
        let (name, stream) = (oldest.map_or(self.events.len(), |it| it.name), Stream(Some(queue)));
        self.row("record", name, "", stream);
        self.events.push_back(Event {
            point,
            name,
            stream,
            row: self.rows,
            host_has_waited: false,
        });
    }

    /// The first event at or after `point`.
    fn covering(&mut self, point: Point) -> Option<&mut Event> {
        let events = self.events.iter_mut().rev();
        let events = events.filter(|event| event.point.timeline() == point.timeline());
        events.take_while(|event| event.point.epoch() >= point.epoch()).last()
    }

    pub fn wait(&mut self, queue: Timeline, point: Point) {
        let timeline = point.timeline();
        if timeline == queue {
            return;
        }
        if timeline.kind() == Some(Kind::Queue)
            && !Table.is_complete(point)
            && self.covering(point).is_none()
        {
            self.record(timeline, point);
        }
        if let Some(&mut Event { name, .. }) = self.covering(point) {
            self.row("wait", name, "", Stream(Some(queue)));
        }
    }

    /// The host has seen the event at `point` complete. The format has a host wait only for all of a
    /// stream's work, so for an earlier event a stream of the host's own waits first.
    pub fn synchronize(&mut self, point: Point) {
        let last_row = self.rows;
        let Some(event) = self.covering(point).filter(|event| event.point == point) else { return };
        if std::mem::replace(&mut event.host_has_waited, true) {
            return;
        }
        let (name, stream) =
            (event.name, if event.row == last_row { event.stream } else { Stream(None) });
        if stream.0.is_none() {
            self.row("wait", name, "", stream);
        }
        self.row("sync", "", "", stream);
    }
}
