//! The promises, kept as plainly as they can be: maps, and loops over all of them.
//!
//! It is told what the device was given and what the pool handed out, and panics when the two
//! together break a promise. It uses nothing of fencepool's.

mod moves;
mod outlook;

use std::collections::BTreeMap;
use std::ops::Range;

pub use outlook::{Need, Outlook, Standing};

/// Something that work is counted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// A stream, by its number.
    Stream(usize),
    /// A semaphore, by its number.
    Semaphore(usize),
}

/// A count on each of some lanes.
pub type Clock = BTreeMap<Lane, u64>;

/// Raises `clock` to `other`.
pub fn join(clock: &mut Clock, other: &Clock) {
    for (&lane, &count) in other {
        let known = clock.entry(lane).or_default();
        *known = count.max(*known);
    }
}

/// A slab or a page that is committed.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// Its addresses.
    pub range: Range<u64>,
    /// The slab or virtual range that it is in. No reservation spans two.
    pub slab: u64,
    /// The member of the pool that may hand it out again, if any.
    pub member: Option<usize>,
}

/// What a range's owners have left on it.
#[derive(Clone, Debug, Default)]
pub struct Past {
    /// The work that has been given its bytes. Nothing may be handed out ahead of this.
    pub work: Clock,
    /// All that the pool was told to wait for. Nothing may be held back after this.
    pub death: Clock,
}

/// A range, its past, and the work of its present owner.
#[derive(Clone, Debug)]
struct Touched {
    range: Range<u64>,
    past: Past,
    own: Clock,
}

/// What is committed, who holds it, and what work may touch it.
#[derive(Debug, Default)]
pub struct Oracle {
    /// What later work on each stream is ordered after.
    pub clocks: BTreeMap<Lane, Clock>,
    /// What has finished.
    pub done: Clock,
    /// The most that may be committed.
    pub budget: Option<u64>,
    /// The most that has been.
    pub peak: u64,
    chunks: BTreeMap<u64, Chunk>,
    live: BTreeMap<u64, Touched>,
    released: Vec<Touched>,
    /// Chunks that the driver would not take back.
    condemned: Vec<Range<u64>>,
    moves: moves::Moves,
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Oracle {
    /// Puts one more piece of work on a stream, and returns it.
    pub fn enqueue(&mut self, stream: Lane) -> Clock {
        let count = self.clocks.entry(stream).or_default().entry(stream).or_default();
        *count += 1;
        [(stream, *count)].into()
    }

    /// What later work on `stream` is ordered after.
    pub fn clock(&self, stream: Lane) -> Clock {
        self.clocks.get(&stream).cloned().unwrap_or_default()
    }

    /// Whether later work on `stream` is ordered after so much of `lane`.
    pub fn is_after(&self, stream: Lane, lane: Lane, count: u64) -> bool {
        self.clocks.get(&stream).and_then(|clock| clock.get(&lane)) >= Some(&count)
    }

    /// Orders a stream's later work after `clock`.
    pub fn order(&mut self, stream: Lane, clock: &Clock) {
        join(self.clocks.entry(stream).or_default(), clock);
    }

    /// Whether `work` has finished, or is ahead of whatever `stream` is given next.
    pub fn is_safe(&self, work: &Clock, stream: Option<Lane>) -> bool {
        let known = stream.and_then(|stream| self.clocks.get(&stream));
        work.iter().all(|(lane, &count)| {
            count == 0
                || [Some(&self.done), known].iter().flatten().any(|it| it.get(lane) >= Some(&count))
        })
    }

    /// The driver has given memory.
    pub fn commit(&mut self, chunk: Chunk) {
        self.chunks.insert(chunk.range.start, chunk);
        self.peak = self.peak.max(self.committed());
        assert!(self.committed() <= self.budget.unwrap_or(u64::MAX), "promise 3: over budget");
    }

    /// The slab that `address` is in serves no other request.
    pub fn dedicate(&mut self, address: u64) {
        let (_, chunk) = self.chunks.range_mut(..=address).next_back().expect("it is committed");
        chunk.member = None;
    }

    /// The driver has refused to take a chunk back.
    pub fn condemn(&mut self, start: u64) {
        self.condemned.extend(self.chunks.get(&start).map(|chunk| chunk.range.clone()));
    }

    /// The driver has been given memory back.
    pub fn decommit(&mut self, start: u64) {
        let range = self.chunks.remove(&start).expect("the memory was committed").range;
        let held = self.live.values().find(|live| overlap(&live.range, &range));
        assert!(held.is_none(), "promise 1: {held:x?} went back to the driver");
        let work = self.exhume(&range).unwrap_or_default().work;
        self.condemned.retain(|other| *other != range);
        assert!(self.is_safe(&work, None), "promise 2: {range:x?} went back ahead of {work:?}");
    }

    /// Takes `range` out of what is released, and returns its past, if it had an owner.
    fn exhume(&mut self, range: &Range<u64>) -> Option<Past> {
        let mut past = None::<Past>;
        for old in
            self.released.extract_if(.., |old| overlap(&old.range, range)).collect::<Vec<_>>()
        {
            let past = past.get_or_insert_default();
            join(&mut past.work, &old.past.work);
            join(&mut past.death, &old.past.death);
            let rests = [old.range.start..range.start, range.end..old.range.end];
            let rests = rests.into_iter().filter(|rest| !rest.is_empty());
            self.released.extend(rests.map(|range| Touched { range, ..old.clone() }));
        }
        past
    }

    /// The pool has handed out a range. Returns whether any of it had an owner before.
    pub fn grant(&mut self, range: Range<u64>, alignment: u64) -> bool {
        assert_eq!(range.start % alignment, 0, "promise 1: {range:x?} is not aligned");
        let other = self.live.values().find(|live| overlap(&live.range, &range));
        assert!(other.is_none(), "promise 1: {range:x?} overlaps {other:x?}");
        let within = |(run, _): &(Range<u64>, _)| run.start <= range.start && range.end <= run.end;
        assert!(self.runs().iter().any(within), "promise 1: {range:x?} is not committed");
        let past = self.exhume(&range);
        let was_used = past.is_some();
        let (past, own) = (past.unwrap_or_default(), Clock::new());
        self.live.insert(range.start, Touched { range, past, own });
        was_used
    }

    /// The pool says that `stream`, or the host, may touch the range at `address` from now on.
    pub fn admit(&self, address: u64, stream: Option<Lane>) {
        let Touched { range, past: Past { work: earlier, .. }, .. } = &self.live[&address];
        assert!(
            self.is_safe(earlier, stream),
            "promise 2: {stream:?} got {range:x?} ahead of {earlier:?}; it is after {:?}, and \
             {:?} has finished",
            stream.map(|stream| self.clock(stream)),
            self.done,
        );
    }

    /// The work of the earlier owners of the live range at `address`.
    pub fn earlier(&self, address: u64) -> &Clock {
        &self.live[&address].past.work
    }

    /// `work` touches the range at `address`.
    pub fn touch(&mut self, address: u64, work: &Clock) {
        join(&mut self.owned(address).own, work);
        self.keep_until(address, work);
    }

    /// The pool has been told to keep the range at `address` until `clock`, with or without work.
    pub fn keep_until(&mut self, address: u64, clock: &Clock) {
        join(&mut self.owned(address).past.death, clock);
    }

    /// The range at `address` has become a buffer, whose birth stands for all that came before.
    pub fn rebirth(&mut self, address: u64, birth: Clock) {
        self.owned(address).past.death = birth;
    }

    fn owned(&mut self, address: u64) -> &mut Touched {
        self.live.get_mut(&address).expect("the range is live")
    }

    /// The range at `address` has been released.
    pub fn release(&mut self, address: u64) {
        let mut gone = self.live.remove(&address).expect("the range is live");
        join(&mut gone.past.work, &std::mem::take(&mut gone.own));
        self.released.push(gone);
    }

    /// The bytes committed.
    pub fn committed(&self) -> u64 {
        self.chunks.values().map(|chunk| chunk.range.end - chunk.range.start).sum()
    }

    /// How many ranges are live, and their bytes.
    pub fn reserved(&self) -> (u64, u64) {
        let bytes = self.live.values().map(|live| live.range.end - live.range.start);
        (self.live.len() as u64, bytes.sum())
    }

    /// The released bytes that unfinished work may touch.
    pub fn busy(&self) -> u64 {
        let busy = self.released.iter().filter(|gone| !self.is_safe(&gone.past.work, None));
        busy.map(|gone| gone.range.end - gone.range.start).sum()
    }

    /// The bytes of the chunks that have a live range in them.
    pub fn pinned(&self) -> u64 {
        let chunks = self.chunks.values().map(|chunk| &chunk.range);
        let pinned = chunks.filter(|chunk| self.live.values().any(|it| overlap(&it.range, chunk)));
        pinned.map(|chunk| chunk.end - chunk.start).sum()
    }

    /// The stretches of committed memory, each with its member.
    fn runs(&self) -> Vec<(Range<u64>, Option<usize>)> {
        let (mut runs, mut slab) = (Vec::<(Range<u64>, _)>::new(), None);
        for chunk in self.chunks.values() {
            match runs.last_mut() {
                Some((run, _)) if slab == Some(chunk.slab) && run.end == chunk.range.start => {
                    run.end = chunk.range.end;
                }
                _ => runs.push((chunk.range.clone(), chunk.member)),
            }
            slab = Some(chunk.slab);
        }
        runs
    }
}
