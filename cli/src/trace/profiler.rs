//! The Chrome trace that PyTorch's profiler exports. Only its memory events are kept.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, BufReader, Read};

use serde_core::de::{
    self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::Value;

use super::decode::Input;
use super::recording::{self, Recording, UNLISTED};
use super::row::Notes;
use super::run::{BEFORE, Failed, Mention, Run};
use super::sites::{Site, Sites};
use super::{advice, limits, number};
use crate::size::Bytes;
use crate::{Error, Position, Result};

/// A memory event, with the allocator's own totals after it.
struct Sample {
    time: f64,
    position: Position,
    kind: Kind,
    size: u64,
    allocated: Option<u64>,
    reserved: Option<u64>,
}

/// With the buffer's address.
#[derive(Clone, Copy)]
enum Kind {
    Alloc(u64),
    Free(u64),
    Failure,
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
    if profile.devices.is_empty() && profile.snapshot {
        return Err(snapshot_as_json());
    }
    if profile.devices.is_empty() {
        return Err(Error::input(
            "the JSON has no [memory] events: export it from torch.profiler.profile(profile_memory=True)",
        ));
    }
    let runs = profile.devices.into_iter().map(|(name, samples)| Ok((name, run(samples)?)));
    Recording::of_device(runs.collect::<Result<_>>()?, device, &Sites::default(), notes)
}

/// The events do not name their stream.
fn run(mut samples: Vec<Sample>) -> Result<Run> {
    // The file lists one thread after another.
    samples.sort_by(|a, b| a.time.total_cmp(&b.time));
    let mut run = Run::default();
    for &Sample { time, position, kind, size, reserved, .. } in &samples {
        // The total is that after the event, so it holds for the event's own row.
        reserved.into_iter().for_each(|bytes| run.reserve(bytes));
        run.advance(position)?;
        match kind {
            Kind::Alloc(address) => run.alloc(Mention::plain(address, size, 0)),
            Kind::Free(address) => run.free(Mention::plain(address, size, 0)),
            Kind::Failure => {
                let clock = time as i64;
                run.fail(Failed { size, stream: 0, site: Site::NONE, device_free: None, clock });
            }
        }
    }
    let before = samples.first().and_then(|first| match first.kind {
        Kind::Alloc(_) => first.allocated?.checked_sub(first.size),
        Kind::Free(_) => first.allocated?.checked_add(first.size),
        Kind::Failure => first.allocated,
    });
    // Those that the profile frees are known one by one, and the others only as a sum.
    let known = run.lives.iter().filter(|life| life.born == BEFORE);
    let rest = known.fold(before.unwrap_or(0), |rest, life| rest.saturating_sub(life.buffer.size));
    if rest > 0 {
        let size = number::checked_size(rest.into()).map_err(|e| e.at(samples[0].position))?;
        run.begin(Mention { site: Site::BEFORE, ..Mention::plain(UNLISTED, size, 0) }, BEFORE);
    }
    Ok(run)
}

/// Reads a list of events, or an object that has one under `traceEvents`.
#[derive(Default)]
struct Profile {
    devices: BTreeMap<String, Vec<Sample>>,
    held: usize,
    /// Whether the object has a key of a snapshot's.
    snapshot: bool,
    /// Our own error, which serde can only carry as text.
    fault: Option<Error>,
}

impl Profile {
    fn add(&mut self, fields: &Fields, position: Position) -> Result<()> {
        if fields.in_timeline {
            return Err(advice::unusable(advice::TIMELINE));
        }
        if !fields.get("total_size").is_null() {
            return Err(snapshot_as_json());
        }
        let failed = fields.get("name") == "[OutOfMemory]";
        if fields.get("name") != "[memory]" && !failed {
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
        let (kind, size) = if failed {
            (Kind::Failure, bytes as u64)
        } else {
            let address = optional("Addr").ok_or_else(no_address)? as u64;
            let kind = if bytes < 0 { Kind::Free(address) } else { Kind::Alloc(address) };
            (kind, number::checked_size(bytes.saturating_abs())?)
        };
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
            position,
            kind,
            size,
            allocated: total("Total Allocated"),
            reserved: total("Total Reserved"),
        };
        self.devices.entry(device).or_default().push(sample);
        self.held += 1;
        Ok(())
    }
}

fn no_address() -> Error {
    Error::input(format!(
        "the memory event has no whole number for \"Addr\". This is a profile with no addresses, \
         as old versions of PyTorch write, so frees cannot be matched. With a newer one, export \
         the profile again, or {}",
        advice::RECORD
    ))
}

fn snapshot_as_json() -> Error {
    Error::input(
        "the file is a PyTorch snapshot that was saved as JSON. Make it a pickle, in Python: \
         pickle.dump(json.load(open(FILE)), open(\"run.pickle\", \"wb\"))",
    )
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
                "segments" | "device_traces" => {
                    self.snapshot = true;
                    map.next_value().map(|IgnoredAny| ())?
                }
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

/// The keys that are read. The first three are the event's own, and the rest are in its `args`.
const KEYS: [&str; 9] = [
    "name",
    "ts",
    // Of a segment, in a snapshot that was saved as JSON.
    "total_size",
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
    /// Whether it is no event but a list, as the items of a memory timeline are.
    in_timeline: bool,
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

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        self.in_timeline = !self.in_args;
        while let Some(IgnoredAny) = list.next_element()? {}
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match KEYS.iter().position(|known| *known == key) {
                Some(at) if self.in_args == (at >= 3) => self.values[at] = map.next_value()?,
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
