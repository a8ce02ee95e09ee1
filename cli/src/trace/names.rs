//! The numbers that stand for a trace's ids, and the checks that need to remember earlier rows.

use std::borrow::Cow;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, HashSet, HashTable};

use super::limits;
use crate::error::quoted;
use crate::{Error, Result};

/// A trace's own names for its buffers and streams.
#[derive(Debug, Default)]
pub struct Names {
    hasher: DefaultHashBuilder,
    buffers: Numbering,
    streams: Numbering,
    events: Numbering,
    freed: RecentlyFreed,
}

impl Names {
    /// The id of a buffer that is live, or that the latest row freed.
    pub fn buffer(&self, buffer: u32) -> Cow<'_, str> {
        self.buffers.name(buffer)
    }

    /// The name of a stream.
    pub fn stream(&self, stream: u32) -> Cow<'_, str> {
        self.streams.name(stream)
    }

    /// The number of the stream with this name, or the next one if no row has named it.
    pub fn stream_named(&self, name: &str) -> u32 {
        let name = name.as_bytes();
        self.streams.find(self.hasher.hash_one(name), name).unwrap_or(self.streams())
    }

    /// How many streams the rows so far have named.
    pub fn streams(&self) -> u32 {
        self.streams.names.len() as u32
    }

    /// Two streams whose names are probably one, typed in two ways: they differ only in letter
    /// case, or in the marks at their end.
    pub fn look_alike_streams(&self) -> Option<[u32; 2]> {
        let mut seen = HashMap::new();
        (0..self.streams()).find_map(|stream| {
            let plain = self.stream(stream).trim_end_matches(['.', ',', ';', ':']).to_lowercase();
            seen.insert(plain, stream).map(|first| [first, stream])
        })
    }

    pub(super) fn allocate(&mut self, id: &[u8]) -> Result<u32> {
        let hash = self.hasher.hash_one(id);
        if self.buffers.find(hash, id).is_some() {
            return Err(Error::input(format!(
                "duplicate id: buffer {} is already live",
                quoted(id)
            )));
        }
        self.buffers.add(hash, id, limits::ITEMS, "live buffers")
    }

    /// `None` for a buffer from before the recording began.
    pub(super) fn live(&mut self, id: &[u8]) -> Result<Option<u32>> {
        let hash = self.hasher.hash_one(id);
        match self.buffers.find(hash, id) {
            None if self.freed.contains(hash) => {
                Err(Error::input(format!("use after free: buffer {} has been freed", quoted(id))))
            }
            buffer => Ok(buffer),
        }
    }

    /// `None` for a buffer from before the recording began.
    pub(super) fn free(&mut self, id: &[u8]) -> Result<Option<u32>> {
        let hash = self.hasher.hash_one(id);
        let buffer = self.buffers.remove(hash, id);
        if buffer.is_none() && self.freed.contains(hash) {
            return Err(Error::input(format!(
                "double free: buffer {} has been freed already",
                quoted(id)
            )));
        }
        self.freed.insert(hash);
        Ok(buffer)
    }

    pub(super) fn stream_number(&mut self, name: &[u8]) -> Result<u32> {
        self.streams.find_or_add(self.hasher.hash_one(name), name, limits::STREAMS, "streams")
    }

    pub(super) fn record(&mut self, name: &[u8]) -> Result<u32> {
        self.events.find_or_add(self.hasher.hash_one(name), name, limits::ITEMS, "names of events")
    }

    pub(super) fn recorded(&self, name: &[u8]) -> Result<u32> {
        let event = self.events.find(self.hasher.hash_one(name), name);
        event.ok_or_else(|| {
            Error::input(format!("wait for event {}, which was never recorded", quoted(name)))
        })
    }
}

/// Gives each name a small number. Numbers and their storage are used again, so a steady trace
/// does not allocate.
#[derive(Debug, Default)]
struct Numbering {
    table: HashTable<Entry>,
    names: Vec<Vec<u8>>,
    spare: Vec<u32>,
}

/// It repeats the start of its name, so that finding a short one among many is one cache miss.
#[derive(Debug)]
struct Entry {
    hash: u64,
    number: u32,
    length: u32,
    start: [u8; 16],
}

impl Entry {
    fn new(hash: u64, number: u32, name: &[u8]) -> Self {
        let mut start = [0; 16];
        let kept = name.len().min(start.len());
        start[..kept].copy_from_slice(&name[..kept]);
        Self { hash, number, length: name.len() as u32, start }
    }

    fn is(&self, name: &[u8], names: &[Vec<u8>]) -> bool {
        self.start.get(..self.length as usize).unwrap_or_else(|| &names[self.number as usize])
            == name
    }
}

impl Numbering {
    fn name(&self, number: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.names.get(number as usize).map_or(&[], Vec::as_slice))
    }

    fn find(&self, hash: u64, name: &[u8]) -> Option<u32> {
        self.table.find(hash, |entry| entry.is(name, &self.names)).map(|entry| entry.number)
    }

    fn add(&mut self, hash: u64, name: &[u8], limit: usize, what: &str) -> Result<u32> {
        if self.table.len() == limit {
            return Err(Error::input(format!("more {what} than the limit of {limit}")));
        }
        let number = self.spare.pop().unwrap_or_else(|| {
            self.names.push(Vec::new());
            self.names.len() as u32 - 1
        });
        name.clone_into(&mut self.names[number as usize]);
        self.table.insert_unique(hash, Entry::new(hash, number, name), |entry| entry.hash);
        Ok(number)
    }

    fn find_or_add(&mut self, hash: u64, name: &[u8], limit: usize, what: &str) -> Result<u32> {
        self.find(hash, name).map_or_else(|| self.add(hash, name, limit, what), Ok)
    }

    fn remove(&mut self, hash: u64, name: &[u8]) -> Option<u32> {
        let entry = self.table.find_entry(hash, |entry| entry.is(name, &self.names)).ok()?;
        let (Entry { number, .. }, _) = entry.remove();
        self.spare.push(number);
        Some(number)
    }
}

/// Tells a double free from the free of a buffer older than the recording, in bounded memory: the
/// hashes of the latest ids freed, in two generations.
#[derive(Debug, Default)]
struct RecentlyFreed([Generation; 2]);

/// Most traces never ask, so hashes are only listed, and move into the set when one does.
#[derive(Debug, Default)]
struct Generation {
    listed: Vec<u64>,
    set: HashSet<u64>,
}

impl RecentlyFreed {
    fn insert(&mut self, hash: u64) {
        let [new, old] = &mut self.0;
        if new.listed.len() + new.set.len() == limits::REMEMBERED_FREES {
            std::mem::swap(new, old);
            new.listed.clear();
            new.set.clear();
        }
        new.listed.push(hash);
    }

    fn contains(&mut self, hash: u64) -> bool {
        self.0.iter_mut().any(|generation| {
            generation.set.extend(generation.listed.drain(..));
            generation.set.contains(&hash)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_one_hash_are_told_apart_at_any_length() {
        let names = ["a", "a\0", "0123456789abcdef", "0123456789abcdefg", "0123456789abcdefh"];
        let mut numbering = Numbering::default();
        for _ in 0..2 {
            let numbers =
                names.map(|name| numbering.find_or_add(7, name.as_bytes(), 9, "").unwrap());
            assert_eq!(numbers, [0, 1, 2, 3, 4]);
        }
    }

    #[test]
    fn a_free_is_remembered_for_the_stated_time_and_not_for_ever() {
        let window = limits::REMEMBERED_FREES as u64;
        let mut freed = RecentlyFreed::default();
        (0..=2 * window).for_each(|hash| freed.insert(hash));
        assert!(freed.contains(window) && freed.contains(2 * window));
        assert!(!freed.contains(window - 1));
    }
}
