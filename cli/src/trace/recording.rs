//! What the formats that are read at once have in common: a list of allocations and frees.

use std::vec;

use super::account::{Account, Summary};
use super::limits;
use super::names::Names;
use super::row::{Notes, Op, Row};
use super::run::{Ordered, Run};
use super::sites::Sites;
use crate::{Error, Position, Result};

/// How an allocation counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It is live, and takes memory.
    Buffer,
    /// A segment of a private pool: it takes memory, and is not live.
    Pool,
    /// A buffer in such a segment: it is live, and takes no more memory.
    Private,
}

/// An allocation or a free, in a recording that has been put in order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Event {
    /// An address, or an index into the recording's ids.
    pub key: u64,
    pub size: u64,
    pub role: Role,
    pub frees: bool,
    pub stream: u64,
    pub position: Position,
}

/// The address of the one buffer that stands for all that a profile counts and does not list.
pub(super) const UNLISTED: u64 = u64::MAX;

pub(super) struct Recording {
    events: vec::IntoIter<Event>,
    /// Empty where the keys are addresses.
    ids: Vec<Box<[u8]>>,
}

impl Recording {
    /// Every free in `events` follows its allocation.
    pub fn with_ids(events: Vec<Event>, ids: Vec<Box<[u8]>>) -> Self {
        Self { events: events.into_iter(), ids }
    }

    /// The rows of `ordered`. What else it says goes in `notes`.
    pub fn of(ordered: &Ordered, sites: &Sites, notes: &mut Notes) -> Self {
        let run = &ordered.run;
        (notes.unmatched_frees, notes.missing_frees) = (run.unmatched_frees, run.missing_frees);
        notes.reserved = most_reserved(run);
        notes.account = Some(Account::new(ordered, sites));
        let events = ordered.changes.iter().map(|change| {
            let life = ordered.life(change);
            Event {
                key: life.buffer.address,
                size: life.buffer.size,
                role: life.buffer.role,
                frees: !change.begins,
                stream: if change.begins { life.buffer.stream } else { life.freed_on },
                position: run.position(change.time),
            }
        });
        Self::with_ids(events.collect(), Vec::new())
    }

    /// Takes the device that the user named, or else the last to fail, or else the fullest GPU.
    /// `devices` is not empty.
    pub fn of_device(
        devices: Vec<(String, Run)>,
        wanted: Option<&str>,
        sites: &Sites,
        notes: &mut Notes,
    ) -> Result<Self> {
        let finish = |(name, run): (String, Run)| Ok((name, run.finish()?));
        let devices = devices.into_iter().map(finish).collect::<Result<Vec<_>>>()?;
        let wanted = wanted.map(|name| match name.trim().parse::<u32>() {
            Ok(index) => format!("cuda:{index}"),
            Err(_) => name.trim().to_lowercase(),
        });
        let chosen = match &wanted {
            Some(wanted) => devices.iter().find(|(name, _)| name == wanted),
            None => devices.iter().rev().max_by_key(|(name, Ordered { run, peak_live, .. })| {
                let failed = run.failed.map(|(_, failed)| failed.clock);
                (failed, name != "cpu", *peak_live, most_reserved(run))
            }),
        };
        let (name, ordered) = chosen.ok_or_else(|| {
            let names = Vec::from_iter(devices.iter().map(|(name, _)| name.as_str())).join(", ");
            let wanted = wanted.unwrap_or_default();
            Error::input(format!("the file has nothing on {wanted:?}, only on {names}"))
        })?;
        let recording = Self::of(ordered, sites, notes);
        notes.device = Some(name.clone());
        let summary = |(name, ordered): &(String, Ordered)| Summary {
            device: name.clone(),
            peak_live: ordered.peak_live,
            reserved: most_reserved(&ordered.run),
            failures: ordered.run.failures,
        };
        notes.account.get_or_insert_default().devices = devices.iter().map(summary).collect();
        Ok(recording)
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
        let Event { key, size, role, .. } = event;
        let address;
        let id = if self.ids.is_empty() {
            address = match role {
                Role::Pool => format!("private pool at {key:#x}"),
                _ if key == UNLISTED => "older buffers".to_owned(),
                _ => format!("{key:#x}"),
            };
            address.as_bytes()
        } else {
            &self.ids[key as usize]
        };
        let stream = names.stream_number(event.stream.to_string().as_bytes())?;
        if event.frees {
            return Ok(names.free(id)?.map_or(Op::Skip, |buffer| Op::Free { buffer, stream }));
        }
        let buffer = names.allocate(id)?;
        Ok(match role {
            Role::Buffer => Op::Alloc { buffer, size, stream },
            Role::Pool => Op::Hold { buffer, size, stream },
            Role::Private => Op::Private { buffer, size, stream },
        })
    }
}

/// An allocator with no cache, such as PyTorch's for the CPU, reports 0.
fn most_reserved(run: &Run) -> Option<u64> {
    run.reserved.iter().map(|&(_, bytes)| bytes).max().filter(|&bytes| bytes > 0)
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
