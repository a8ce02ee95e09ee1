//! Python's pickle, protocols 2 to 5, read as data. An opcode that names or calls code is an error.
//!
//! A snapshot is mostly stack frames that a replay has no use for, so only what the caller can ask
//! about is kept: whole numbers, lists, and the strings and keys in its vocabulary. Objects refer
//! to each other by index, so no input can make reading or dropping them recurse.

use std::io::{self, Read};

use super::decode::Input;
use super::limits;
use crate::size::Bytes;
use crate::{Error, Position, Result};

/// One value in a [`Pickle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Value(u32);

/// Stands for everything that is not kept.
const OTHER: Value = Value(0);

enum Object {
    Other,
    Integer(i64),
    Word(u8),
    List(Vec<Value>),
    Dict(Vec<(u8, Value)>),
}

pub(super) struct Pickle {
    vocabulary: &'static [&'static str],
    objects: Vec<Object>,
}

impl Pickle {
    /// Returns the pickle and its outermost value.
    pub fn read(input: Input<'_>, vocabulary: &'static [&'static str]) -> Result<(Self, Value)> {
        let words = (0..vocabulary.len() as u8).map(Object::Word);
        let pickle =
            Self { vocabulary, objects: [Object::Other].into_iter().chain(words).collect() };
        let mut machine =
            Machine { input, offset: 0, pickle, stack: vec![], marks: vec![], memo: vec![] };
        loop {
            let position = Position::Byte(machine.offset);
            if let Some(root) = machine.step().map_err(|error| error.at(position))? {
                // Gzip checks its sum only at the end.
                io::copy(&mut machine.input.take(1), &mut io::sink())?;
                return Ok((machine.pickle, root));
            }
        }
    }

    pub fn get(&self, dict: Value, key: &str) -> Option<Value> {
        let Object::Dict(entries) = self.object(dict) else { return None };
        entries
            .iter()
            .find(|(word, _)| self.vocabulary[usize::from(*word)] == key)
            .map(|&(_, value)| value)
    }

    pub fn integer(&self, dict: Value, key: &str) -> Option<i64> {
        match self.object(self.get(dict, key)?) {
            Object::Integer(value) => Some(*value),
            _ => None,
        }
    }

    pub fn word(&self, dict: Value, key: &str) -> Option<&'static str> {
        match self.object(self.get(dict, key)?) {
            Object::Word(word) => Some(self.vocabulary[usize::from(*word)]),
            _ => None,
        }
    }

    /// The items of a list or tuple. Taking them keeps a walk linear, however the file shares them.
    pub fn take_items(&mut self, list: Option<Value>) -> Vec<Value> {
        match &mut self.objects[list.unwrap_or(OTHER).0 as usize] {
            Object::List(items) => std::mem::take(items),
            _ => Vec::new(),
        }
    }

    fn object(&self, value: Value) -> &Object {
        &self.objects[value.0 as usize]
    }
}

struct Machine<'a> {
    input: Input<'a>,
    offset: u64,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl Machine<'_> {
    /// Runs one opcode. The last one returns the outermost value.
    fn step(&mut self) -> Result<Option<Value>> {
        let opcode = self.unsigned(1)? as u8;
        match opcode {
            0x80 => self.skip(1)?, // PROTO
            0x95 => self.skip(8)?, // FRAME
            b'.' => return self.top().map(Some),
            b'(' if self.marks.len() == limits::NESTING => {
                return Err(past_limit("depth of nesting", limits::NESTING));
            }
            b'(' => self.marks.push(self.stack.len()),

            b'N' | 0x88 | 0x89 => self.push(OTHER)?, // NONE, NEWTRUE, NEWFALSE
            b'G' => self.skip(8).and_then(|()| self.push(OTHER))?, // BINFLOAT
            b'K' => {
                self.unsigned(1).and_then(|value| self.create(Object::Integer(value as i64)))?
            }
            b'M' => {
                self.unsigned(2).and_then(|value| self.create(Object::Integer(value as i64)))?
            }
            b'J' => self.long(4)?,
            0x8a => self.unsigned(1).and_then(|length| self.long(length))?,
            0x8b => self.unsigned(4).and_then(|length| self.long(length))?,

            // Text and bytes, by the width of their length.
            0x8c | b'U' | b'C' => self.text(1)?,
            b'X' | b'T' | b'B' => self.text(4)?,
            0x8d | 0x8e | 0x96 => self.text(8)?,

            b']' | b')' | 0x8f => self.create(Object::List(Vec::new()))?, // a list, tuple or set
            b'}' => self.create(Object::Dict(Vec::new()))?,
            0x85..=0x87 => {
                self.last(usize::from(opcode - 0x84)).and_then(|start| self.tuple(start))?
            }
            b't' | b'l' | 0x91 => self.mark().and_then(|start| self.tuple(start))?,
            b'a' => self.last(1).and_then(|start| self.fill(start))?,
            b's' => self.last(2).and_then(|start| self.fill(start))?,
            b'e' | b'u' | 0x90 => self.mark().and_then(|start| self.fill(start))?,
            b'0' => self.last(1).map(|start| self.stack.truncate(start))?, // POP
            b'1' => self.mark().map(|start| self.stack.truncate(start))?,  // POP_MARK

            0x94 => self.put(self.memo.len() as u64)?, // MEMOIZE
            b'q' => self.unsigned(1).and_then(|index| self.put(index))?,
            b'r' => self.unsigned(4).and_then(|index| self.put(index))?,
            b'h' => self.unsigned(1).and_then(|index| self.recall(index))?,
            b'j' => self.unsigned(4).and_then(|index| self.recall(index))?,

            b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                return Err(Error::input(
                    "the pickle names Python code, which is never run: a memory snapshot is plain data",
                ));
            }
            _ => {
                return Err(damaged(&format!(
                    "opcode {opcode:#04x} is not one that a snapshot uses"
                )));
            }
        }
        Ok(None)
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.offset += bytes.len() as u64;
        if self.offset > limits::PICKLE {
            return Err(past_limit("size", Bytes(limits::PICKLE)));
        }
        self.input.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::input("the pickle is cut short"),
            _ => error.into(),
        })
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn skip(&mut self, length: u64) -> Result<()> {
        if length > limits::TOKEN {
            return Err(past_limit("longest string", Bytes(limits::TOKEN)));
        }
        let mut scratch = [0; 256];
        (0..length)
            .step_by(256)
            .try_for_each(|done| self.read(&mut scratch[..(length - done).min(256) as usize]))
    }

    /// A two's complement integer. One of 64 unsigned bits, such as a pointer, wraps.
    fn long(&mut self, length: u64) -> Result<()> {
        if length > 9 {
            return self.skip(length).and_then(|()| self.push(OTHER));
        }
        let mut bytes = [0; 16];
        let (low, high) = bytes.split_at_mut(length as usize);
        self.read(low)?;
        high.fill(if low.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 });
        match i128::from_le_bytes(bytes) {
            value if (i64::MIN.into()..=u64::MAX.into()).contains(&value) => {
                self.create(Object::Integer(value as i64))
            }
            _ => self.push(OTHER),
        }
    }

    fn text(&mut self, width: usize) -> Result<()> {
        let length = self.unsigned(width)?;
        let mut bytes = [0; 32];
        if length > bytes.len() as u64 {
            return self.skip(length).and_then(|()| self.push(OTHER));
        }
        let text = &mut bytes[..length as usize];
        self.read(text)?;
        let word = self.pickle.vocabulary.iter().position(|word| word.as_bytes() == text);
        self.push(word.map_or(OTHER, |word| Value(word as u32 + 1)))
    }

    fn push(&mut self, value: Value) -> Result<()> {
        if self.stack.len() == limits::PICKLE_STACK {
            return Err(past_limit("longest batch of items", limits::PICKLE_STACK));
        }
        self.stack.push(value);
        Ok(())
    }

    fn create(&mut self, object: Object) -> Result<()> {
        if self.pickle.objects.len() == limits::ITEMS {
            return Err(past_limit("number of objects", limits::ITEMS));
        }
        self.pickle.objects.push(object);
        self.push(Value(self.pickle.objects.len() as u32 - 1))
    }

    /// Where the last `count` values start, which must all lie above the latest mark.
    fn last(&self, count: usize) -> Result<usize> {
        let start = self.stack.len().checked_sub(count);
        start
            .filter(|start| self.marks.last() <= Some(start))
            .ok_or_else(|| damaged("a value is missing"))
    }

    fn top(&self) -> Result<Value> {
        Ok(self.stack[self.last(1)?])
    }

    fn mark(&mut self) -> Result<usize> {
        self.marks.pop().ok_or_else(|| damaged("a mark is missing"))
    }

    fn tuple(&mut self, start: usize) -> Result<()> {
        let items = self.stack.split_off(start);
        self.create(Object::List(items))
    }

    /// Moves the values from `start` on into the list or dictionary below them.
    fn fill(&mut self, start: usize) -> Result<()> {
        let target = start.checked_sub(1).map_or(OTHER, |at| self.stack[at]);
        let values = self.stack.drain(start..);
        match &mut self.pickle.objects[target.0 as usize] {
            Object::List(items) => items.extend(values),
            Object::Dict(entries) if values.len().is_multiple_of(2) => {
                for &[key, value] in values.as_slice().as_chunks().0 {
                    if (1..=self.pickle.vocabulary.len() as u32).contains(&key.0) {
                        let word = key.0 as u8 - 1;
                        entries.retain(|&(other, _)| other != word);
                        entries.push((word, value));
                    }
                }
            }
            _ => return Err(damaged("items have no list or dictionary to go in")),
        }
        Ok(())
    }

    fn put(&mut self, index: u64) -> Result<()> {
        let (value, index) = (self.top()?, index as usize);
        // Picklers count up from 0 or 1, so a gap could only ask for memory.
        if index > self.memo.len() + 1 {
            return Err(damaged("its memo has a gap"));
        }
        if index >= limits::ITEMS {
            return Err(past_limit("number of objects", limits::ITEMS));
        }
        self.memo.resize(self.memo.len().max(index + 1), OTHER);
        self.memo[index] = value;
        Ok(())
    }

    fn recall(&mut self, index: u64) -> Result<()> {
        let value = self
            .memo
            .get(index as usize)
            .ok_or_else(|| damaged("it recalls a value that it never stored"))?;
        self.push(*value)
    }
}

fn damaged(how: &str) -> Error {
    Error::input(format!("the pickle is damaged: {how}"))
}

fn past_limit(what: &str, limit: impl std::fmt::Display) -> Error {
    Error::input(format!("the pickle's {what} is past the limit of {limit}"))
}
