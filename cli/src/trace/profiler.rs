//! The Chrome trace that PyTorch's profiler exports. Only its `[memory]` events are kept.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, BufReader, Read};

use serde_core::de::{
    self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::Value;

use super::decode::Input;
use super::recording::{self, Event, Recording};
use super::row::Notes;
use super::{limits, number};
use crate::size::Bytes;
use crate::{Error, Position, Result};

/// A memory event, with the allocator's own totals after it.
struct Sample {
    time: f64,
    event: Event,
    allocated: Option<u64>,
    reserved: Option<u64>,
}

pub(super) fn read(input: Input<'_>, device: Option<&str>, notes: &mut Notes) -> Result<Recording> {
    let mut profile = Profile::default();
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(Bounded::new(input)));
    if let Err(error) = profile.deserialize(&mut json).and_then(|()| json.end()) {
        return Err(profile.fault.unwrap_or_else(|| {
            let state = if error.is_eof() { "is cut short" } else { "cannot be read" };
            Error::input(format!("the JSON {state}: {error}"))
        }));
    }
    if profile.devices.is_empty() {
        return Err(Error::input(
            "the JSON has no [memory] events: export it from torch.profiler.profile(profile_memory=True)",
        ));
    }
    let mut samples = recording::choose_device(profile.devices, device, notes)?;
    // The file lists one thread after another.
    samples.sort_by(|a, b| a.time.total_cmp(&b.time));
    // The CPU's allocator has no cache, and reports 0.
    notes.reserved =
        samples.iter().filter_map(|sample| sample.reserved).max().filter(|&bytes| bytes > 0);
    notes.live_before = samples.first().and_then(|Sample { event, allocated, .. }| {
        if event.frees {
            (*allocated)?.checked_add(event.size)
        } else {
            (*allocated)?.checked_sub(event.size)
        }
    });
    Ok(Recording::by_address(samples.into_iter().map(|sample| sample.event).collect(), notes).0)
}

/// Reads a list of events, or an object that has one under `traceEvents`.
#[derive(Default)]
struct Profile {
    devices: BTreeMap<String, Vec<Sample>>,
    held: usize,
    /// Our own error, which serde can only carry as text.
    fault: Option<Error>,
}

impl Profile {
    fn add(&mut self, fields: &Fields, position: Position) -> Result<()> {
        if fields.get("name") != "[memory]" {
            return Ok(());
        }
        recording::check_room(self.held)?;
        let optional = |key| whole_number(fields.get(key));
        let required = |key| {
            optional(key).ok_or_else(|| {
                Error::input(format!("the memory event has no whole number for {key:?}"))
            })
        };
        let total = |key| optional(key).and_then(|bytes| u64::try_from(bytes).ok());
        let bytes = required("Bytes")?;
        if bytes == 0 {
            return Ok(());
        }
        let size = number::checked_size(bytes.saturating_abs())?;
        // The events do not name their stream.
        let event =
            Event { key: required("Addr")? as u64, size, frees: bytes < 0, stream: 0, position };
        let time = fields.get("ts").as_f64().or_else(|| fields.get("ts").as_str()?.parse().ok());
        let time = time.ok_or_else(|| Error::input("the memory event has no number for \"ts\""))?;
        let device =
            match (optional("Device Type").unwrap_or(0), optional("Device Id").unwrap_or(0)) {
                (0, _) => "cpu".to_owned(),
                (1, index) => format!("cuda:{index}"),
                (kind, index) => format!("type{kind}:{index}"),
            };
        let sample = Sample {
            time,
            event,
            allocated: total("Total Allocated"),
            reserved: total("Total Reserved"),
        };
        self.devices.entry(device).or_default().push(sample);
        self.held += 1;
        Ok(())
    }
}

/// Tools that filter a profile may write `512` again as `"512"` or `512.0`.
fn whole_number(value: &Value) -> Option<i128> {
    let exact = |float: &f64| float.fract() == 0.0 && float.abs() < (1u64 << 53) as f64;
    match value {
        Value::Number(number) => {
            number.as_i128().or_else(|| number.as_f64().filter(exact).map(|float| float as i128))
        }
        _ => value.as_str()?.parse().ok(),
    }
}

impl<'de> DeserializeSeed<'de> for &mut Profile {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Profile {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of trace events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match &*key {
                "traceEvents" => map.next_value_seed(&mut *self)?,
                _ => map.next_value().map(|IgnoredAny| ())?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        for index in 1.. {
            let (mut fields, position) = (Fields::default(), Position::Entry(index));
            if events.next_element_seed(&mut fields)?.is_none() {
                break;
            }
            if let Err(error) = self.add(&fields, position) {
                return Err(de::Error::custom(self.fault.insert(error.at(position))));
            }
        }
        Ok(())
    }
}

/// The keys that are read. The first two are the event's own, and the rest are in its `args`.
const KEYS: [&str; 8] = [
    "name",
    "ts",
    "Bytes",
    "Addr",
    "Device Type",
    "Device Id",
    "Total Allocated",
    "Total Reserved",
];

/// The values of [`KEYS`] in one event.
#[derive(Default)]
struct Fields {
    values: [Value; KEYS.len()],
    in_args: bool,
}

impl Fields {
    fn get(&self, key: &str) -> &Value {
        KEYS.iter().position(|known| *known == key).map_or(&Value::Null, |at| &self.values[at])
    }
}

impl<'de> DeserializeSeed<'de> for &mut Fields {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Fields {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a trace event, which is an object")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match KEYS.iter().position(|known| *known == key) {
                Some(at) if self.in_args == (at >= 2) => self.values[at] = map.next_value()?,
                None if key == "args" && !self.in_args => {
                    self.in_args = true;
                    map.next_value_seed(&mut *self)?;
                    self.in_args = false;
                }
                _ => map.next_value().map(|IgnoredAny| ())?,
            }
        }
        Ok(())
    }
}

/// Holds JSON to the limits on nesting and on one token. serde_json has neither for what it skips.
///
/// It also blanks escapes and all but printable ASCII in strings. No string that is read has any,
/// and one raw path or damaged name in another event should not cost the whole profile.
struct Bounded<'a> {
    input: Input<'a>,
    depth: usize,
    token: u64,
    in_string: bool,
    escaped: bool,
}

impl<'a> Bounded<'a> {
    fn new(input: Input<'a>) -> Self {
        Self { input, depth: 0, token: 0, in_string: false, escaped: false }
    }
}

impl Read for Bounded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        for byte in &mut buffer[..count] {
            self.token += 1;
            match *byte {
                _ if self.escaped => (*byte, self.escaped) = (b'/', false),
                ..b' ' | 0x80.. if self.in_string => *byte = b'?',
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.escaped = *byte == b'\\',
                b'[' | b'{' if self.depth == limits::NESTING => {
                    return Err(io::Error::other(format!(
                        "it is nested deeper than the limit of {}",
                        limits::NESTING
                    )));
                }
                b'[' | b'{' => self.depth += 1,
                b']' | b'}' => self.depth = self.depth.saturating_sub(1),
                b',' | b':' => self.token = 0,
                _ => {}
            }
        }
        if self.token > limits::TOKEN {
            return Err(io::Error::other(format!(
                "a value is longer than the limit of {}",
                Bytes(limits::TOKEN)
            )));
        }
        Ok(count)
    }
}
