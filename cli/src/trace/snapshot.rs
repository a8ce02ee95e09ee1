//! PyTorch's memory snapshot: for each device, the latest events and the segments held at the end.

use std::collections::BTreeMap;

use super::decode::Input;
use super::number;
use super::pickle::{Pickle, Value};
use super::recording::{self, Event, Recording};
use super::row::Notes;
use crate::{Error, Position, Result};

#[rustfmt::skip]
const VOCABULARY: &[&str] = &[
    "device_traces", "action", "addr", "size", "stream",
    "alloc", "free", "free_requested", "free_completed",
    "segment_alloc", "segment_free", "segment_map", "segment_unmap",
    "segments", "device", "total_size", "blocks", "requested_size", "state", "inactive",
];

pub(super) fn read(input: Input<'_>, device: Option<&str>, notes: &mut Notes) -> Result<Recording> {
    let (mut pickle, root) = Pickle::read(input, VOCABULARY)?;
    let mut devices = BTreeMap::new();
    for (index, entries) in
        pickle.take_items(pickle.get(root, "device_traces")).into_iter().enumerate()
    {
        let entries = pickle.take_items(Some(entries));
        if entries.iter().any(|&entry| pickle.word(entry, "action").is_some()) {
            devices.insert(format!("cuda:{index}"), entries);
        }
    }
    if devices.is_empty() {
        let what = match pickle.get(root, "segments") {
            Some(_) => "the snapshot has no history",
            None => "the pickle is not a PyTorch memory snapshot",
        };
        let advice = "call torch.cuda.memory._record_memory_history() before the run, and _dump_snapshot() after it";
        return Err(Error::input(format!("{what}: {advice}")));
    }
    let entries = recording::choose_device(devices, device, notes)?;
    let (events, growth) = history(&pickle, &entries)?;
    let (recording, balance) = Recording::by_address(events, notes);
    if let Some(end) = held_at_end(&mut pickle, root, notes.device.as_deref()) {
        notes.reserved = u64::try_from(end.reserved - growth.last + growth.peak).ok();
        notes.live_before =
            u64::try_from(end.live - i128::from(balance.left) + i128::from(balance.unmatched)).ok();
    }
    Ok(recording)
}

/// The bytes in PyTorch's segments, over what they were when the history begins.
#[derive(Default)]
struct Growth {
    last: i128,
    peak: i128,
}

fn history(pickle: &Pickle, entries: &[Value]) -> Result<(Vec<Event>, Growth)> {
    // A free completes later than it was requested when other streams used the buffer. The file
    // does not say which, so the buffer has to stay live until then.
    let completes =
        entries.iter().any(|&entry| pickle.word(entry, "action") == Some("free_completed"));
    let (mut events, mut growth) = (Vec::new(), Growth::default());
    for (&entry, index) in entries.iter().zip(1..) {
        let position = Position::Entry(index);
        let missing =
            |key| Error::input(format!("the event has no whole number for {key:?}")).at(position);
        let field = |key| pickle.integer(entry, key).ok_or_else(|| missing(key));
        let size =
            || number::checked_size(field("size")?.into()).map_err(|error| error.at(position));
        match pickle.word(entry, "action") {
            Some("free_requested") if completes => {}
            Some(action @ ("alloc" | "free" | "free_requested" | "free_completed")) => {
                recording::check_room(events.len())?;
                let stream = pickle.integer(entry, "stream").unwrap_or(0) as u64;
                events.push(Event {
                    key: field("addr")? as u64,
                    size: size()?,
                    frees: action != "alloc",
                    stream,
                    position,
                });
            }
            Some("segment_alloc" | "segment_map") => growth.last += i128::from(size()?),
            Some("segment_free" | "segment_unmap") => growth.last -= i128::from(size()?),
            _ => {}
        }
        growth.peak = growth.peak.max(growth.last);
    }
    Ok((events, growth))
}

#[derive(Default)]
struct Held {
    reserved: i128,
    live: i128,
}

/// `None` if the file does not list its segments.
fn held_at_end(pickle: &mut Pickle, root: Value, device: Option<&str>) -> Option<Held> {
    let mut held = Held::default();
    for segment in pickle.take_items(Some(pickle.get(root, "segments")?)) {
        if Some(&*format!("cuda:{}", pickle.integer(segment, "device").unwrap_or(0))) != device {
            continue;
        }
        held.reserved += i128::from(pickle.integer(segment, "total_size")?);
        for block in pickle.take_items(pickle.get(segment, "blocks")) {
            if pickle.word(block, "state") != Some("inactive") {
                // Events give the size that was asked for, so the two can be subtracted.
                held.live += i128::from(
                    pickle.integer(block, "requested_size").or(pickle.integer(block, "size"))?,
                );
            }
        }
    }
    Some(held)
}
