//! The CSV that RMM's logging adaptor writes: one row for each call, in order, for one device.

use super::number;
use super::recording::Recording;
use super::row::Notes;
use super::run::{Failed, Mention, Run};
use super::sites::{Site, Sites};
use super::table::{Columns, Table};
use crate::error::quoted;
use crate::{Error, Result};

pub(super) const COLUMNS: Columns = ["action", "pointer", "size", "stream"];

pub(super) fn read(mut table: Table<'_>, notes: &mut Notes) -> Result<Recording> {
    let mut run = Run::default();
    while table.advance()? {
        let position = table.position();
        // The log is buffered, so a process that is killed leaves it ending in mid-row.
        if table.row()[3].is_empty() && table.is_unfinished() {
            notes.cut_short = Some(position);
            break;
        }
        run.advance(position).and_then(|()| add(&mut run, &table)).map_err(|e| e.at(position))?;
    }
    if run.lives.is_empty() && run.failures == 0 {
        return Err(Error::input(
            "the RMM log has no allocations: turn logging on before the run, and let the process \
             exit or flush the log",
        ));
    }
    Ok(Recording::of(&run.finish()?, &Sites::default(), notes))
}

fn add(run: &mut Run, table: &Table<'_>) -> Result<()> {
    let [action, address, size, stream] = table.row();
    let is = |name: &str| action.eq_ignore_ascii_case(name.as_bytes());
    if is("allocate failure") {
        let size = number::request(size, table.separator())?;
        let stream = pointer("stream", stream)?;
        run.fail(Failed { size, stream, site: Site::NONE, device_free: None, clock: 0 });
        return Ok(());
    }
    if !is("allocate") && !is("free") {
        let known = "allocate, free or allocate failure";
        return Err(Error::input(format!("unknown action {}: expected {known}", quoted(action))));
    }
    let (address, size) = (pointer("pointer", address)?, number::size(size, table.separator())?);
    let buffer = Mention::plain(address, size, pointer("stream", stream)?);
    match size {
        // Every empty buffer has the same null pointer.
        0 => {}
        _ if is("free") => run.free(buffer),
        _ => run.alloc(buffer),
    }
    Ok(())
}

/// As C's `%p` prints it on any system.
fn pointer(name: &str, field: &[u8]) -> Result<u64> {
    let text = String::from_utf8_lossy(field).to_lowercase();
    if text == "(nil)" {
        return Ok(0);
    }
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16).map_err(|_| {
        Error::input(format!("the {name} {} is not an address such as 0x7f00", quoted(field)))
    })
}
