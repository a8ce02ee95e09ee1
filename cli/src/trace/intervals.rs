//! minimalloc's CSV: one row for each buffer, which lives in `[lower, upper)`.

use super::number;
use super::recording::{self, Event, Recording, Role};
use super::row::Notes;
use super::table::{Columns, Table};
use crate::error::quoted;
use crate::{Error, Result};

pub(super) const COLUMNS: Columns = ["id", "lower", "upper", "size"];

/// What spreadsheets call a row of sums, which would otherwise pass for one huge buffer.
const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];

#[derive(Default)]
struct Intervals {
    events: Vec<(i128, Event)>,
    ids: Vec<Box<[u8]>>,
    /// The highest end of a buffer, where the file is a solution with offsets.
    height: Option<u64>,
    /// The sum of the sizes so far.
    sum: u64,
}

pub(super) fn read(mut table: Table<'_>, notes: &mut Notes) -> Result<Recording> {
    let offsets = table.column("offset").map_err(|error| error.at(table.position()))?;
    let mut intervals = Intervals::default();
    while table.advance()? {
        intervals.add(&table, offsets).map_err(|error| error.at(table.position()))?;
    }
    notes.reserved = intervals.height;
    // The intervals are half open, so at any one time the frees come first.
    intervals.events.sort_by_key(|&(time, event)| (time, !event.frees));
    Ok(Recording::with_ids(
        intervals.events.into_iter().map(|(_, event)| event).collect(),
        intervals.ids,
    ))
}

impl Intervals {
    fn add(&mut self, table: &Table<'_>, offsets: Option<usize>) -> Result<()> {
        recording::check_room(self.events.len())?;
        let ([id, lower, upper, size], separator) = (table.row(), table.separator());
        let lower = number::integer("lower bound", lower, separator)?;
        let upper = number::integer("upper bound", upper, separator)?;
        let size = number::size(size, separator)?;
        if id.is_empty() {
            return Err(Error::input("the id is missing"));
        }
        let label = id.strip_suffix(b":").unwrap_or(id);
        if size == self.sum
            && TOTALS.iter().any(|total| label.eq_ignore_ascii_case(total.as_bytes()))
        {
            return Err(Error::input(format!(
                "{} is the sum of the rows above: remove it, or rename it if it is a buffer",
                quoted(id)
            )));
        }
        self.sum = self.sum.saturating_add(size);
        if upper < lower {
            return Err(Error::input(format!(
                "the buffer ends at {upper}, before it begins at {lower}"
            )));
        }
        if upper == lower {
            return Ok(());
        }
        if let Some(offset) = offsets.map(|at| table.field(at)).filter(|field| !field.is_empty()) {
            let offset = u64::try_from(number::integer("offset", offset, separator)?).ok();
            self.height = self.height.max(offset.map(|offset| offset.saturating_add(size)));
        }
        let event = Event {
            key: self.ids.len() as u64,
            size,
            role: Role::Buffer,
            frees: false,
            stream: 0,
            position: table.position(),
        };
        self.events.extend([(lower, event), (upper, Event { frees: true, ..event })]);
        self.ids.push(id.into());
        Ok(())
    }
}
