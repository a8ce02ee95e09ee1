//! Python's pickle, protocols 2 to 5, read as data. An opcode that names or calls code is an error.

use std::io::{self, BufRead, BufReader, Read};

use super::objects::{Objects, Value, too_many};
use crate::size::Bytes;
use crate::trace::decode::Input;
use crate::trace::limits;
use crate::{Error, Position, Result};

const OTHER: Value = Value::OTHER;

/// Returns the pickle's objects, and the outermost one. Dictionaries keep the keys in `vocabulary`.
pub(super) fn read(
    input: Input<'_>,
    vocabulary: &'static [&'static str],
) -> Result<(Objects, Value)> {
    let mut machine = Machine {
        input: BufReader::new(input),
        offset: 0,
        objects: Objects::new(vocabulary)?,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
    };
    loop {
        let position = Position::Byte(machine.offset);
        if let Some(root) = machine.step().map_err(|error| error.at(position))? {
            // Gzip checks its sum only at the end, and a viewer page pads the pickle.
            io::copy(&mut machine.input.take(4), &mut io::sink())?;
            return Ok((machine.objects, root));
        }
    }
}

struct Machine<'a> {
    /// Buffered again, so that reading an opcode is no dynamic call.
    input: BufReader<Input<'a>>,
    offset: u64,
    objects: Objects,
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

            b'N' | 0x89 => self.push(OTHER)?, // NONE, NEWFALSE
            0x88 => self.push(Value::TRUE)?,
            b'G' => self.skip(8).and_then(|()| self.push(OTHER))?, // BINFLOAT
            b'K' => self.unsigned(1).and_then(|value| self.integer(value as i64))?,
            b'M' => self.unsigned(2).and_then(|value| self.integer(value as i64))?,
            b'J' => self.long(4)?,
            0x8a => self.unsigned(1).and_then(|length| self.long(length))?,
            0x8b => self.unsigned(4).and_then(|length| self.long(length))?,

            // Text and bytes, by the width of their length.
            0x8c | b'U' | b'C' => self.text(1)?,
            b'X' | b'T' | b'B' => self.text(4)?,
            0x8d | 0x8e | 0x96 => self.text(8)?,

            b']' | b')' | 0x8f => self.tuple(self.stack.len())?, // a list, tuple or set
            b'}' => self.objects.add_dict().and_then(|dict| self.push(dict))?,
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
                    "the pickle names Python code, which is never run: a memory snapshot, from \
                     torch.cuda.memory._dump_snapshot(), is plain data",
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

    /// Most of a snapshot is opcodes and one-byte indices, which this takes from the buffer.
    #[inline(always)]
    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        match self.input.buffer().get(..width) {
            Some(ready) if self.offset + 8 <= limits::PICKLE => {
                bytes[..width].copy_from_slice(ready);
                self.input.consume(width);
                self.offset += width as u64;
            }
            _ => self.read(&mut bytes[..width])?,
        }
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
                self.integer(value as i64)
            }
            _ => self.push(OTHER),
        }
    }

    fn integer(&mut self, value: i64) -> Result<()> {
        self.objects.add_integer(value).and_then(|value| self.push(value))
    }

    fn text(&mut self, width: usize) -> Result<()> {
        let length = self.unsigned(width)?;
        let mut bytes = vec![0; length.min(limits::FRAME_TEXT) as usize];
        if length > limits::TOKEN {
            return Err(past_limit("longest string", Bytes(limits::TOKEN)));
        }
        self.read(&mut bytes)?;
        self.skip(length - bytes.len() as u64)?;
        self.objects.add_text(&String::from_utf8_lossy(&bytes)).and_then(|text| self.push(text))
    }

    fn push(&mut self, value: Value) -> Result<()> {
        if self.stack.len() == limits::PICKLE_STACK {
            return Err(past_limit("longest batch of items", limits::PICKLE_STACK));
        }
        self.stack.push(value);
        Ok(())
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
        let list = self.objects.add_list()?;
        self.objects.fill(list, &self.stack[start..])?;
        self.stack.truncate(start);
        self.push(list)
    }

    /// Moves the values from `start` on into the list or dictionary below them.
    fn fill(&mut self, start: usize) -> Result<()> {
        let target = start.checked_sub(1).map_or(OTHER, |at| self.stack[at]);
        if !self.objects.fill(target, &self.stack[start..])? {
            return Err(damaged("items have no list or dictionary to go in"));
        }
        self.stack.truncate(start);
        Ok(())
    }

    fn put(&mut self, index: u64) -> Result<()> {
        let (value, index) = (self.top()?, index as usize);
        // Picklers count up from 0 or 1, so a gap could only ask for memory.
        if index > self.memo.len() + 1 {
            return Err(damaged("its memo has a gap"));
        }
        if index >= limits::PICKLE_OBJECTS {
            return Err(too_many());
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
