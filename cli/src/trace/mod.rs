//! Reading traces: any known format in, one stream of checked [`Row`]s out.

mod account;
pub(crate) mod advice;
mod decode;
mod growth;
mod intervals;
pub mod limits;
mod names;
mod native;
mod number;
mod profiler;
mod recording;
mod rmm;
mod row;
mod run;
mod segments;
mod sites;
mod snapshot;
mod table;

use std::fmt;
use std::io::Read;

pub use account::{Account, Failure, Summary};
use decode::Input;
pub use growth::{Gain, Growth};
pub use names::Names;
use native::Native;
use recording::Recording;
pub(crate) use row::slot;
pub use row::{Format, Notes, Op, Row};
pub use segments::Holding;
pub use sites::{Frame, Origin, Share};
use table::Table;

use crate::Result;

/// An open trace. Our own CSV is read as it is replayed; the other formats are read at once.
pub struct Trace<'a> {
    source: Source<'a>,
    format: Format,
    names: Names,
    notes: Notes,
}

enum Source<'a> {
    Native(Native<'a>),
    Recording(Recording),
}

impl<'a> Trace<'a> {
    /// Recognises the format, through gzip and UTF-16. `device` picks one device of a PyTorch
    /// recording, such as `cuda:1` or `1`; the default is the one that failed, or else the fullest.
    ///
    /// # Errors
    ///
    /// The input cannot be read, is in no known format, is malformed, or passes a [limit](limits).
    pub fn open(input: impl Read + 'a, device: Option<&str>) -> Result<Self> {
        let (input, format) = decode::open(input)?;
        Self::read(input, format, device)
    }

    /// Gives `bytes` straight to one reader, so that a fuzzer need not guess its way there. The
    /// CSV formats are still told apart by their header.
    ///
    /// # Errors
    ///
    /// As [`open`](Self::open).
    pub fn open_as(format: Format, bytes: &'a [u8]) -> Result<Self> {
        Self::read(Box::new(bytes), format, None)
    }

    fn read(input: Input<'a>, mut format: Format, device: Option<&str>) -> Result<Self> {
        let mut notes = Notes::default();
        let source = match format {
            Format::Viewer => {
                return Self::read(snapshot::viewer::pickle(input)?, Format::Snapshot, device);
            }
            Format::Snapshot => Source::Recording(snapshot::read(input, device, &mut notes)?),
            Format::Profiler => Source::Recording(profiler::read(input, device, &mut notes)?),
            Format::Native | Format::Intervals | Format::Rmm => {
                let layouts = [native::COLUMNS, intervals::COLUMNS, rmm::COLUMNS];
                let (table, layout) = Table::open(input, layouts)?;
                format = [Format::Native, Format::Intervals, Format::Rmm][layout];
                match format {
                    Format::Native => Source::Native(Native::new(table)),
                    Format::Rmm => Source::Recording(rmm::read(table, &mut notes)?),
                    _ => Source::Recording(intervals::read(table, &mut notes)?),
                }
            }
        };
        if device.is_some() && notes.device.is_none() {
            return Err(crate::Error::input(format!(
                "this {format} has no devices to choose from"
            )));
        }
        Ok(Self { source, format, names: Names::default(), notes })
    }

    /// The next row, or `None` at the end.
    ///
    /// # Errors
    ///
    /// The row is malformed, contradicts the rows before it, or passes a [limit](limits).
    pub fn next_row(&mut self) -> Result<Option<Row>> {
        match &mut self.source {
            Source::Native(native) => native.next_row(&mut self.names, &mut self.notes),
            Source::Recording(recording) => recording.next_row(&mut self.names),
        }
    }

    /// The format that was recognised.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The file's own names for the numbers in the latest row.
    pub fn names(&self) -> &Names {
        &self.names
    }

    /// What the file says beside its rows. Complete once the last row has been read.
    pub fn notes(&self) -> &Notes {
        &self.notes
    }

    /// How many rows are left, where the format has been read at once.
    pub fn rows_left(&self) -> Option<u64> {
        match &self.source {
            Source::Native(_) => None,
            Source::Recording(recording) => Some(recording.rows_left()),
        }
    }

    /// Reads all the rows that are left.
    ///
    /// # Errors
    ///
    /// As [`next_row`](Self::next_row).
    pub fn rows(&mut self) -> Result<Vec<Row>> {
        std::iter::from_fn(|| self.next_row().transpose()).collect()
    }
}

impl fmt::Debug for Trace<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("format", &self.format).finish_non_exhaustive()
    }
}

/// Reads `bytes` as the command would: unpacked, decoded and recognised.
///
/// # Errors
///
/// As [`Trace::open`] and [`Trace::next_row`].
pub fn parse(bytes: &[u8]) -> Result<Vec<Row>> {
    Trace::open(bytes, None)?.rows()
}
