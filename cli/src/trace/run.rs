//! One device's part of a recording by address, in which each free is paired with its allocation.
//!
//! A recording starts and stops in the middle of a program. A buffer that it frees or lists, and
//! never allocates, is taken to have been there for as long as its address allows. One whose
//! address comes again with no free is taken to last until then. Both err towards more memory.

use hashbrown::HashMap;

use super::recording::{self, Role};
use super::segments::{Segment, Segments};
use super::sites::Site;
use crate::verify::GRANULE;
use crate::{Error, Position, Result};

/// The number of one of the device's entries, from 1.
pub(super) type Time = u32;
/// The time before the first entry.
pub(super) const BEFORE: Time = 0;

/// What an entry says of a buffer.
#[derive(Clone, Copy)]
pub(super) struct Mention {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub site: Site,
    pub role: Role,
}

impl Mention {
    /// From a format that has no call sites and no private pools.
    pub fn plain(address: u64, size: u64, stream: u64) -> Self {
        Self { address, size, stream, site: Site::NONE, role: Role::Buffer }
    }
}

pub(super) struct Life {
    pub buffer: Mention,
    pub born: Time,
    /// When the program let go of it. It stays live, and pending, until it is freed.
    pub released: Option<Time>,
    pub freed: Option<Time>,
    pub freed_on: u64,
    /// The size of its block, where the file lists it as in use at the end.
    pub block: Option<u64>,
}

impl Life {
    /// What it adds to the live bytes.
    pub fn bytes(&self) -> u64 {
        if self.buffer.role == Role::Pool { 0 } else { self.buffer.size.next_multiple_of(GRANULE) }
    }

    /// Whether it is a buffer, and live once the entry at `time` has happened.
    pub fn is_live(&self, time: Time) -> bool {
        let alive = self.born <= time && self.freed.is_none_or(|freed| freed > time);
        alive && self.buffer.role != Role::Pool
    }

    pub fn is_pending(&self, time: Time) -> bool {
        self.is_live(time) && self.released.is_some_and(|released| released <= time)
    }
}

/// A request that the file's own allocator could not serve.
#[derive(Clone, Copy)]
pub(super) struct Failed {
    pub size: u64,
    pub stream: u64,
    pub site: Site,
    /// What the driver had left.
    pub device_free: Option<u64>,
    /// In the file's own unit, to find the last among several devices.
    pub clock: i64,
}

/// The beginning or the end of `lives[life]`. The order of the fields is that of time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Change {
    pub time: Time,
    pub begins: bool,
    /// Buffers from before the recording come back in the order in which they lay.
    address: u64,
    pub life: u32,
}

#[derive(Default)]
pub(super) struct Run {
    pub lives: Vec<Life>,
    /// For each address, its latest life.
    latest: HashMap<u64, u32>,
    /// Of each entry.
    positions: Vec<Position>,
    pub unmatched_frees: u64,
    pub missing_frees: u64,
    /// What the file's own allocator held, from each of these times on.
    pub reserved: Vec<(Time, u64)>,
    pub failures: u64,
    /// The last one.
    pub failed: Option<(Time, Failed)>,
    /// At the last failure, or else at the end.
    pub segments: Option<Segments>,
}

impl Run {
    /// Moves on to the next entry.
    pub fn advance(&mut self, position: Position) -> Result<()> {
        recording::check_room(self.positions.len().max(self.lives.len()))?;
        self.positions.push(position);
        Ok(())
    }

    pub fn now(&self) -> Time {
        self.positions.len() as Time
    }

    pub fn position(&self, time: Time) -> Position {
        time.checked_sub(1).map_or(Position::Start, |at| self.positions[at as usize])
    }

    pub fn alloc(&mut self, buffer: Mention) {
        let now = self.now();
        let latest = self.latest.get(&buffer.address).map(|&at| &mut self.lives[at as usize]);
        if let Some(life) = latest.filter(|life| life.freed.is_none()) {
            self.missing_frees += u64::from(life.released.is_none());
            life.freed = life.released.or(Some(now));
        }
        self.latest.insert(buffer.address, self.lives.len() as u32);
        self.begin(buffer, now);
    }

    /// The program lets go of a buffer, which other streams may still use.
    pub fn release(&mut self, buffer: Mention) {
        let now = self.now();
        self.freed_one(buffer).released = Some(now);
    }

    pub fn free(&mut self, buffer: Mention) {
        let now = self.now();
        let life = self.freed_one(buffer);
        (life.freed, life.freed_on) = (Some(now), buffer.stream);
    }

    fn freed_one(&mut self, buffer: Mention) -> &mut Life {
        let known = self.lives.len();
        let at = self.live_at(buffer);
        self.unmatched_frees += u64::from(at == known);
        &mut self.lives[at]
    }

    /// The file lists `buffer` as in use at the end, in a block of `block` bytes.
    pub fn list(&mut self, buffer: Mention, block: u64, pending: bool) {
        let at = self.live_at(buffer);
        let life = &mut self.lives[at];
        life.block = Some(block);
        life.released = pending.then_some(life.released.unwrap_or(life.born));
        if buffer.site != Site::NONE {
            life.buffer.site = buffer.site;
        }
    }

    /// The live buffer at that address, which is made up if the recording has not allocated it.
    fn live_at(&mut self, buffer: Mention) -> usize {
        let born = match self.latest.get(&buffer.address) {
            Some(&at) => match self.lives[at as usize].freed {
                Some(freed) => freed,
                None => return at as usize,
            },
            None => BEFORE,
        };
        self.latest.insert(buffer.address, self.lives.len() as u32);
        self.begin(Mention { site: Site::BEFORE, ..buffer }, born);
        self.lives.len() - 1
    }

    /// Adds a life that no entry's address will name.
    pub fn begin(&mut self, buffer: Mention, born: Time) -> &mut Life {
        let (at, freed_on) = (self.lives.len(), buffer.stream);
        self.lives.push(Life { buffer, born, released: None, freed: None, freed_on, block: None });
        &mut self.lives[at]
    }

    /// A private pool holds the whole of `segment` from `born` on.
    pub fn hold(&mut self, segment: &Segment, born: Time) {
        let whole = Mention::plain(segment.start, segment.end - segment.start, segment.stream);
        self.begin(Mention { role: Role::Pool, ..whole }, born).freed = segment.freed;
    }

    pub fn fail(&mut self, failed: Failed) {
        self.failures += 1;
        self.failed = Some((self.now(), failed));
    }

    /// The file's own allocator now holds `bytes`.
    pub fn reserve(&mut self, bytes: u64) {
        if self.reserved.last().is_none_or(|&(_, last)| last != bytes) {
            self.reserved.push((self.now(), bytes));
        }
    }

    /// Puts the lives in order of time.
    pub fn finish(mut self) -> Result<Ordered> {
        self.latest = HashMap::new();
        let mut changes = Vec::with_capacity(2 * self.lives.len());
        for (life, Life { buffer, born, freed, .. }) in (0..).zip(&self.lives) {
            let begin = Change { time: *born, begins: true, address: buffer.address, life };
            changes.push(begin);
            changes.extend(freed.map(|time| Change { time, begins: false, ..begin }));
        }
        changes.sort_unstable();
        let (mut live, mut peak) = (0u64, (BEFORE, 0));
        for change in &changes {
            let bytes = self.lives[change.life as usize].bytes();
            let overflow = || Error::input("more bytes are live than 64 bits can count");
            live = if change.begins { live.checked_add(bytes) } else { live.checked_sub(bytes) }
                .ok_or_else(|| overflow().at(self.position(change.time)))?;
            if live > peak.1 {
                peak = (change.time, live);
            }
        }
        Ok(Ordered { run: self, changes, peak_time: peak.0, peak_live: peak.1 })
    }
}

/// A finished [`Run`]. Each change becomes one row.
pub(super) struct Ordered {
    pub run: Run,
    pub changes: Vec<Change>,
    pub peak_time: Time,
    pub peak_live: u64,
}

impl Ordered {
    /// How many rows there are, up to and with those of the entry at `time`.
    pub fn rows_until(&self, time: Time) -> usize {
        self.changes.partition_point(|change| change.time <= time)
    }

    pub fn life(&self, change: &Change) -> &Life {
        &self.run.lives[change.life as usize]
    }

    pub fn live(&self, time: Time) -> impl Iterator<Item = &Life> {
        self.run.lives.iter().filter(move |life| life.is_live(time))
    }
}
