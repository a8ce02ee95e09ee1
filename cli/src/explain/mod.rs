//! `explain`: why a run had no memory, or what made its peak, and what would help.

mod answer;
mod cause;
mod failure;
mod json;
mod remedy;
mod words;

pub use answer::{Answer, Section};
pub use cause::{Reason, Room};

use crate::fit;
use crate::size::Bytes;
use crate::trace::{Account, Failure, Format, Notes, Op, Row, Trace, slot};
use crate::verify::GRANULE;
use crate::{Cause, Error, Result};

/// Past this no GPU could serve a request, and a search for its budget would only take long.
const POSSIBLE: u64 = 1 << 40;
/// A difference of less than one part in this many is not worth another allocator, or a table.
const SLIGHT: u64 = 50;

/// What a file says about its run.
#[derive(Debug)]
pub struct Explanation<'a> {
    format: Format,
    notes: &'a Notes,
    account: Account,
    /// What fencepool needs for the run with its failed request, once that has been searched for.
    need: Option<Result<u64>>,
}

impl<'a> Explanation<'a> {
    /// From the file alone. `None` for a trace that no allocator recorded.
    pub fn recorded(trace: &'a Trace<'_>) -> Option<Self> {
        let (format, notes) = (trace.format(), trace.notes());
        Some(Self { format, notes, account: notes.account.clone()?, need: None })
    }

    /// With what fencepool would need. `rows` are all those of `trace`, and `tick` is called for
    /// each replay.
    ///
    /// # Errors
    ///
    /// The trace allocates nothing.
    pub fn new(trace: &'a Trace<'_>, rows: &[Row], tick: impl FnMut()) -> Result<Self> {
        let mut this = match Self::recorded(trace) {
            Some(recorded) => recorded,
            None => {
                let account = Account { peak_live: peak_live(rows)?, ..Account::default() };
                Self { format: trace.format(), notes: trace.notes(), account, need: None }
            }
        };
        this.need = match &this.account.failure {
            Some(failure) => Some(need_with_request(trace, rows, failure, tick)),
            // One moment says nothing of what the run needs.
            None if this.account.one_moment || rows.is_empty() => None,
            None => Some(fit::fit(rows, tick).map(|fit| fit.safe)),
        };
        Ok(this)
    }

    /// The budget that serves the run and its failed request, if one was found.
    pub fn budget(&self) -> Option<u64> {
        self.need.as_ref()?.as_ref().ok().copied()
    }

    /// What was free when the last request failed, if the file says.
    pub fn room(&self) -> Option<Room> {
        Room::at(self.account.failure.as_ref()?, self.account.streams.as_deref()?)
    }

    /// What PyTorch had reserved then, and what the device had free.
    fn obtainable(&self) -> Option<u64> {
        let failure = self.account.failure.as_ref()?;
        // Under a memory fraction, what the device had free was not the process's to use.
        let free = failure.device_free.filter(|&it| it < cause::segment_for(failure.requested))?;
        Some(failure.reserved?.saturating_add(free))
    }

    /// Why that request failed.
    pub fn reason(&self) -> Option<Reason> {
        let requested = self.account.failure.as_ref()?.requested;
        Some(self.room().map_or(Reason::Unknown, |room| room.judge(requested)))
    }
}

/// The budget that would have served the failed request too.
///
/// # Errors
///
/// No budget could, or the search passes a limit.
pub fn need_with_request(
    trace: &Trace<'_>,
    rows: &[Row],
    failure: &Failure,
    tick: impl FnMut(),
) -> Result<u64> {
    if failure.requested > POSSIBLE {
        let message = format!("no GPU has the {} that it asked for", Bytes(failure.requested));
        return Err(Error::new(Cause::NoRoom, message));
    }
    Ok(fit::fit(&fit::with_request(rows, failure, trace.names()), tick)?.safe)
}

fn peak_live(rows: &[Row]) -> Result<u64> {
    let (mut sizes, mut live, mut peak) = (Vec::<u64>::new(), 0u128, 0);
    for row in rows {
        match row.op {
            Op::Alloc { buffer, size, .. } => {
                *slot(&mut sizes, buffer) = size.next_multiple_of(GRANULE);
                live += u128::from(sizes[buffer as usize]);
            }
            Op::Free { buffer, .. } => live -= u128::from(sizes[buffer as usize]),
            _ => {}
        }
        peak = live.max(peak);
    }
    match u64::try_from(peak) {
        Ok(0) => Err(Error::input("the trace allocates nothing, so there is nothing to explain")),
        Ok(peak) => Ok(peak),
        Err(_) => Err(Error::input("more bytes are live than 64 bits can count")),
    }
}
