//! What the formats that are read at once have in common: a list of allocations and frees.

use std::collections::BTreeMap;
use std::vec;

use hashbrown::HashMap;

use super::limits;
use super::names::Names;
use super::row::{Notes, Op, Row};
use crate::{Error, Position, Result};

/// An allocation or a free, in a recording that has been put in order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Event {
    /// An address, or an index into the recording's ids.
    pub key: u64,
    pub size: u64,
    pub frees: bool,
    pub stream: u64,
    pub position: Position,
}

pub(super) struct Recording {
    events: vec::IntoIter<Event>,
    /// Empty where the keys are addresses.
    ids: Vec<Box<[u8]>>,
}

/// How the bytes live changed, apart from what the rows show.
#[derive(Default)]
pub(super) struct Balance {
    /// Freed in the recording, and allocated before it.
    pub unmatched: u64,
    /// Allocated in the recording, and not freed.
    pub left: u64,
}

impl Recording {
    /// Every free in `events` follows its allocation.
    pub fn with_ids(events: Vec<Event>, ids: Vec<Box<[u8]>>) -> Self {
        Self { events: events.into_iter(), ids }
    }

    /// Pairs frees with allocations by address, and counts those that have no partner.
    pub fn by_address(events: Vec<Event>, notes: &mut Notes) -> (Self, Balance) {
        let mut live = HashMap::new();
        let mut paired = Vec::with_capacity(events.len());
        let mut balance = Balance::default();
        for event in events {
            let before =
                if event.frees { live.remove(&event.key) } else { live.insert(event.key, event) };
            match before {
                Some(before) => {
                    notes.missing_frees += u64::from(!event.frees);
                    paired.push(Event { frees: true, position: event.position, ..before });
                }
                None if event.frees => {
                    notes.unmatched_frees += 1;
                    balance.unmatched = balance.unmatched.saturating_add(event.size);
                }
                None => {}
            }
            paired.extend((!event.frees).then_some(event));
        }
        balance.left = live.values().fold(0, |sum, event| sum.saturating_add(event.size));
        (Self::with_ids(paired, Vec::new()), balance)
    }

    pub fn rows_left(&self) -> u64 {
        self.events.len() as u64
    }

    pub fn next_row(&mut self, names: &mut Names) -> Result<Option<Row>> {
        let Some(event) = self.events.next() else { return Ok(None) };
        let op = self.op(event, names).map_err(|error| error.at(event.position))?;
        Ok(Some(Row { op, position: event.position }))
    }

    fn op(&self, event: Event, names: &mut Names) -> Result<Op> {
        let address;
        let id = if self.ids.is_empty() {
            address = format!("{:#x}", event.key);
            address.as_bytes()
        } else {
            &self.ids[event.key as usize]
        };
        let stream = names.stream_number(event.stream.to_string().as_bytes())?;
        Ok(if event.frees {
            names.free(id)?.map_or(Op::Skip, |buffer| Op::Free { buffer, stream })
        } else {
            Op::Alloc { buffer: names.allocate(id)?, size: event.size, stream }
        })
    }
}

/// Refuses to hold one more event than the limit.
pub(super) fn check_room(held: usize) -> Result<()> {
    if held < limits::ITEMS {
        return Ok(());
    }
    Err(Error::input(format!(
        "more events than the limit of {}: record a shorter run",
        limits::ITEMS
    )))
}

/// Takes the device that the user named, or else the GPU with the most events. `devices` is not
/// empty, and holds only those that have events.
pub(super) fn choose_device<T>(
    mut devices: BTreeMap<String, Vec<T>>,
    wanted: Option<&str>,
    notes: &mut Notes,
) -> Result<Vec<T>> {
    let busiest =
        || devices.iter().rev().max_by_key(|(name, events)| (*name != "cpu", events.len()));
    let name = wanted
        .map(str::to_lowercase)
        .or_else(|| busiest().map(|(name, _)| name.clone()))
        .unwrap_or_default();
    let events = devices.remove(&name);
    notes.other_devices = devices.into_keys().collect();
    let events = events.ok_or_else(|| {
        Error::input(format!(
            "the file has no events on {name:?}, only on {}",
            notes.other_devices.join(", ")
        ))
    })?;
    notes.device = Some(name);
    Ok(events)
}
