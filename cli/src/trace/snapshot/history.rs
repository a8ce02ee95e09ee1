//! One device of a snapshot. Its segments are known at the end, so they are followed backwards
//! through the history; its buffers are then followed forwards.

use super::frames::Frames;
use super::objects::{Objects, Value};
use crate::trace::number;
use crate::trace::recording::{self, Role};
use crate::trace::run::{BEFORE, Failed, Mention, Run, Time};
use crate::trace::segments::{Segment, Segments};
use crate::trace::sites::Site;
use crate::{Error, Position, Result};

/// The size of every segment that PyTorch cuts small buffers from.
const SMALL_SEGMENT: u64 = 2 << 20;

#[derive(Default)]
pub(super) struct Device {
    pub entries: Vec<Value>,
    /// Each with its blocks.
    pub segments: Vec<(Value, Vec<Value>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Alloc,
    /// The program lets go. The free completes later if other streams used the buffer; the file
    /// does not say which, so the buffer has to stay live until then.
    Release,
    Free,
    Grow,
    Shrink {
        expandable: bool,
    },
    Fail,
}

pub(super) fn action(objects: &Objects, entry: Value) -> Option<Action> {
    Some(match &**objects.text(objects.get(entry, "action"))? {
        "alloc" => Action::Alloc,
        "free_requested" => Action::Release,
        "free" | "free_completed" => Action::Free,
        "segment_alloc" | "segment_map" => Action::Grow,
        "segment_free" => Action::Shrink { expandable: false },
        "segment_unmap" => Action::Shrink { expandable: true },
        "oom" => Action::Fail,
        _ => return None,
    })
}

/// An entry, a segment or a block.
#[derive(Clone, Copy)]
struct Record<'a> {
    objects: &'a Objects,
    value: Value,
    /// For messages.
    what: &'static str,
}

impl<'a> Record<'a> {
    fn get(self, key: &str) -> Value {
        self.objects.get(self.value, key)
    }

    /// A pointer, or a size that may have wrapped, is all 64 bits.
    fn optional(self, key: &str) -> Option<u64> {
        self.objects.integer(self.get(key)).map(|value| value as u64)
    }

    fn required(self, key: &str) -> Result<u64> {
        let missing = || Error::input(format!("{} has no whole number for {key:?}", self.what));
        self.optional(key).ok_or_else(missing)
    }

    fn size(self, key: &str) -> Result<u64> {
        number::checked_size((self.required(key)? as i64).into())
    }

    fn text(self, key: &str) -> Option<&'a str> {
        self.objects.text(self.get(key)).map(|text| &**text)
    }

    fn stream(self) -> u64 {
        self.optional("stream").unwrap_or(0)
    }

    /// The common pool's id is `(0, 0)`.
    fn is_private(self, key: &str) -> bool {
        let mut id = self.objects.items(self.get(key)).take(2);
        id.any(|part| self.objects.integer(part).is_some_and(|part| part != 0))
    }
}

/// Small, since there may be tens of millions.
struct Entry {
    value: Value,
    action: Action,
    /// In the file's list, from 1.
    number: u32,
    /// Whether its address lies in a private pool.
    private: bool,
}

impl Entry {
    fn record<'a>(&self, objects: &'a Objects) -> Record<'a> {
        Record { objects, value: self.value, what: "the event" }
    }

    fn position(&self) -> Position {
        Position::Entry(self.number.into())
    }
}

impl Device {
    /// `listed` says whether the file has a list of segments at all.
    pub fn run(&self, objects: &Objects, frames: &mut Frames, listed: bool) -> Result<Run> {
        recording::check_room(self.entries.len())?;
        let entries = self.entries.iter().zip(1..).filter_map(|(&value, number)| {
            Some(Entry { value, action: action(objects, value)?, number, private: false })
        });
        let mut entries = Vec::from_iter(entries);
        let (mut segments, mut reserved) = (Segments::default(), 0);
        for &(value, _) in &self.segments {
            let record = Record { objects, value, what: "a segment" };
            segments.insert(final_segment(record)?);
            reserved += i128::from(record.size("total_size")?);
        }
        let mut run = Run::default();
        reserved -= rewind(objects, &mut entries, segments, &mut run)?;
        follow(objects, &entries, reserved.max(0), frames, &mut run)?;
        if !listed {
            (run.segments, run.reserved) = (None, Vec::new());
        }
        for (value, blocks) in &self.segments {
            let segment = Record { objects, value: *value, what: "a segment" };
            list_blocks(segment, blocks, frames, &mut run)?;
        }
        settle_frees(&entries, &mut run);
        Ok(run)
    }
}

fn final_segment(record: Record<'_>) -> Result<Segment> {
    let (start, size) = (record.optional("address").unwrap_or(0), record.size("total_size")?);
    Ok(Segment {
        start,
        end: start.saturating_add(size),
        stream: record.stream(),
        private: record.is_private("segment_pool_id"),
        expandable: record.get("is_expandable") == Value::TRUE,
        large: record.text("segment_type").map_or(size > SMALL_SEGMENT, |kind| kind == "large"),
        freed: None,
    })
}

/// Undoes the history on the final `segments`. Returns by how much it made them grow.
fn rewind(
    objects: &Objects,
    entries: &mut [Entry],
    mut segments: Segments,
    run: &mut Run,
) -> Result<i128> {
    let last_failure = entries.iter().rposition(|entry| entry.action == Action::Fail);
    let moment = last_failure.unwrap_or(entries.len());
    let mut growth = 0;
    if moment == entries.len() {
        run.segments = Some(segments.clone());
    }
    for (at, entry) in entries.iter_mut().enumerate().rev() {
        let (record, time) = (entry.record(objects), at as Time + 1);
        let start = record.optional("addr").unwrap_or(0);
        let size = || record.size("size").map_err(|error| error.at(entry.position()));
        match entry.action {
            Action::Fail if at == moment => run.segments = Some(segments.clone()),
            Action::Grow => {
                let size = size()?;
                growth += i128::from(size);
                let pieces = segments.remove(start..start.saturating_add(size));
                pieces.iter().filter(|piece| piece.private).for_each(|piece| run.hold(piece, time));
            }
            Action::Shrink { expandable } => {
                let size = size()?;
                growth -= i128::from(size);
                segments.insert(Segment {
                    start,
                    end: start.saturating_add(size),
                    stream: record.stream(),
                    // Older versions do not say, so a pool that is gone passes for the common one.
                    private: record.is_private("pool_id"),
                    expandable,
                    large: size > SMALL_SEGMENT,
                    freed: Some(time),
                });
            }
            _ => entry.private = segments.is_private(start),
        }
    }
    segments.iter().filter(|piece| piece.private).for_each(|piece| run.hold(piece, BEFORE));
    Ok(growth)
}

fn follow(
    objects: &Objects,
    entries: &[Entry],
    mut reserved: i128,
    frames: &mut Frames,
    run: &mut Run,
) -> Result<()> {
    let bytes = |reserved: i128| u64::try_from(reserved.max(0)).unwrap_or(u64::MAX);
    run.reserve(bytes(reserved));
    let mut step = |entry: &Entry| {
        let record = entry.record(objects);
        run.advance(entry.position())?;
        let mut site = || frames.site(objects, record.get("frames"));
        // The frames of a free say where it was freed, and are of no use.
        let buffer = |site| -> Result<_> {
            let (address, size) = (record.required("addr")?, record.size("size")?);
            Ok(Mention { address, size, stream: record.stream(), site, role: role(entry.private) })
        };
        match entry.action {
            Action::Alloc => run.alloc(buffer(site())?),
            Action::Release => run.release(buffer(Site::NONE)?),
            Action::Free => run.free(buffer(Site::NONE)?),
            Action::Grow => reserved += i128::from(record.size("size")?),
            Action::Shrink { .. } => reserved -= i128::from(record.size("size")?),
            Action::Fail => run.fail(Failed {
                size: record.required("size")?,
                stream: record.stream(),
                site: site(),
                device_free: record.optional("device_free"),
                clock: record.optional("time_us").unwrap_or(0) as i64,
            }),
        }
        run.reserve(bytes(reserved));
        Ok(())
    };
    entries
        .iter()
        .try_for_each(|entry| step(entry).map_err(|error: Error| error.at(entry.position())))
}

fn role(private: bool) -> Role {
    if private { Role::Private } else { Role::Buffer }
}

/// Before PyTorch 2.1 a block has no address, and keeps its frames and its size under `history`.
fn list_blocks(
    segment: Record<'_>,
    blocks: &[Value],
    frames: &mut Frames,
    run: &mut Run,
) -> Result<()> {
    let (objects, mut offset) = (segment.objects, 0u64);
    for &value in blocks {
        recording::check_room(run.lives.len())?;
        let block = Record { objects, value, what: "a block" };
        if block.text("state") != Some("inactive") {
            let latest = objects.items(block.get("history")).next();
            let source = latest.map_or(block, |value| Record { value, ..block });
            let asked = [(block, "requested_size"), (source, "real_size")].into_iter();
            let mut asked = asked.filter(|(record, key)| record.optional(key).is_some());
            let (record, key) = asked.next().unwrap_or((block, "size"));
            let buffer = Mention {
                address: match block.optional("address") {
                    Some(address) => address,
                    None => segment.required("address")?.wrapping_add(offset),
                },
                size: record.size(key)?,
                stream: segment.stream(),
                site: frames.site(objects, source.get("frames")),
                role: role(segment.is_private("segment_pool_id")),
            };
            let pending = block.text("state").is_some_and(|state| state.ends_with("_free"));
            run.list(buffer, block.optional("size").unwrap_or(buffer.size), pending);
        }
        offset = offset.wrapping_add(block.optional("size").unwrap_or(0));
    }
    Ok(())
}

/// A history may have been told to skip either half of a free, and may begin between the two.
fn settle_frees(entries: &[Entry], run: &mut Run) {
    let completes = entries.iter().any(|entry| entry.action == Action::Free);
    let buffers = || run.lives.iter().filter(|life| life.buffer.role != Role::Pool);
    let requests = !buffers()
        .any(|life| life.born != BEFORE && life.freed.is_some() && life.released.is_none());
    for life in run.lives.iter_mut().filter(|life| life.buffer.role != Role::Pool) {
        match (life.released, life.freed) {
            (Some(_), None) if !completes && life.block.is_none() => life.freed = life.released,
            (None, Some(_)) if requests => life.released = Some(BEFORE),
            _ => {}
        }
    }
}
