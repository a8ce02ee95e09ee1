//! Our own format, read a row at a time.

use super::names::Names;
use super::number;
use super::row::{Notes, Op, Row};
use super::table::{Columns, Table};
use crate::error::quoted;
use crate::{Error, Result};

pub(super) const COLUMNS: Columns = ["op", "id", "size", "stream"];

pub(super) struct Native<'a>(Table<'a>);

impl<'a> Native<'a> {
    pub fn new(table: Table<'a>) -> Self {
        Self(table)
    }

    pub fn next_row(&mut self, names: &mut Names, notes: &mut Notes) -> Result<Option<Row>> {
        if !self.0.advance()? {
            return Ok(None);
        }
        let position = self.0.position();
        let op = self.op(names, notes).map_err(|error| error.at(position))?;
        Ok(Some(Row { op, position }))
    }

    fn op(&self, names: &mut Names, notes: &mut Notes) -> Result<Op> {
        let [op, id, size, stream] = self.0.row();
        let is = |name: &str| op.eq_ignore_ascii_case(name.as_bytes());
        let stream_in = |names: &mut Names| names.stream_number(present("stream", stream)?);
        let id = || present("id", id);
        Ok(if is("alloc") {
            let size = number::size(size, self.0.separator())?;
            Op::Alloc { buffer: names.allocate(id()?)?, size, stream: stream_in(names)? }
        } else if is("free") {
            let (buffer, stream) = (names.free(id()?)?, stream_in(names)?);
            notes.unmatched_frees += u64::from(buffer.is_none());
            buffer.map_or(Op::Skip, |buffer| Op::Free { buffer, stream })
        } else if is("use") {
            let (buffer, stream) = (names.live(id()?)?, stream_in(names)?);
            buffer.map_or(Op::Skip, |buffer| Op::Use { buffer, stream })
        } else if is("record") {
            Op::Record { event: names.record(id()?)?, stream: stream_in(names)? }
        } else if is("wait") {
            Op::Wait { event: names.recorded(id()?)?, stream: stream_in(names)? }
        } else if is("sync") {
            // Read as it stands, `sync,S` would quietly wait for every stream.
            if stream.is_empty() && (id().is_ok() || !size.is_empty()) {
                return Err(Error::input(
                    "a sync names its stream in the column \"stream\": sync,,,S",
                ));
            }
            Op::Sync { stream: (!stream.is_empty()).then(|| stream_in(names)).transpose()? }
        } else {
            let known = "alloc, use, free, record, wait or sync";
            return Err(Error::input(format!(
                "unknown operation {}: expected {known}",
                quoted(op)
            )));
        })
    }
}

fn present<'a>(column: &str, field: &'a [u8]) -> Result<&'a [u8]> {
    if field.is_empty() { Err(Error::input(format!("the {column} is missing"))) } else { Ok(field) }
}
