//! The command's readers. Any bytes give either an error that says something, or rows that hang
//! together and an explanation that agrees with them.

use std::collections::{BTreeMap, BTreeSet};

use fencepool_cli::Result;
use fencepool_cli::explain::Explanation;
use fencepool_cli::trace::{Account, Format, Op, Row, Trace, limits};

fn check(trace: Result<Trace<'_>>) {
    let (rows, trace) = match trace.and_then(|mut trace| Ok((trace.rows()?, trace))) {
        Ok(read) => read,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    check_rows(&rows);
    if let (Some(account), Some(explanation)) =
        (&trace.notes().account, Explanation::recorded(&trace))
    {
        check_account(account, &rows);
        let answer = explanation.answer().to_string();
        assert!(!answer.contains(|c: char| c.is_control() && c != '\n'), "{answer:?}");
        assert_eq!(explanation.json()["oom"].is_null(), account.failures == 0);
    }
}

/// What is said of the run agrees with its rows.
fn check_account(account: &Account, rows: &[Row]) {
    let (mut sizes, mut live) = (BTreeMap::new(), vec![0]);
    for row in rows {
        let now = live[live.len() - 1];
        live.push(match row.op {
            Op::Alloc { buffer, size, .. } | Op::Private { buffer, size, .. } => {
                now + *sizes.entry(buffer).or_insert(size.next_multiple_of(256))
            }
            Op::Free { buffer, .. } => now - sizes.remove(&buffer).unwrap_or(0),
            _ => now,
        });
    }
    assert_eq!(Some(&account.peak_live), live.iter().max());
    assert_eq!(account.live_before, live[account.rows_before]);
    assert!(account.failure.iter().all(|failure| failure.live == live[failure.rows]));
    assert!(account.sites.iter().map(|site| site.bytes).sum::<u64>() <= account.peak_live);
    for it in account.streams.iter().flatten() {
        assert_eq!(it.used + it.pending + it.free() + it.private, it.reserved);
    }
}

fn check_rows(rows: &[Row]) {
    let (mut live, mut recorded) = (BTreeSet::new(), BTreeSet::new());
    for row in rows {
        let consistent = match row.op {
            Op::Alloc { buffer, size, .. }
            | Op::Hold { buffer, size, .. }
            | Op::Private { buffer, size, .. } => size <= limits::SIZE && live.insert(buffer),
            Op::Use { buffer, .. } => live.contains(&buffer),
            Op::Free { buffer, .. } => live.remove(&buffer),
            Op::Record { event, .. } => {
                recorded.insert(event);
                true
            }
            Op::Wait { event, .. } => recorded.contains(&event),
            Op::Sync { .. } | Op::Skip => true,
        };
        assert!(consistent, "{row:?} contradicts the rows before it");
        assert!(row.op.stream().is_none_or(|stream| (stream as usize) < limits::STREAMS));
    }
}

/// A whole file, which is a table unless it looks like something else: gzip, UTF-16, headers, and the
/// columns of the command's own CSV and of minimalloc's.
pub fn csv(input: &[u8]) {
    check(Trace::open(input, None));
}

/// A PyTorch memory snapshot, which is a pickle.
pub fn snapshot(input: &[u8]) {
    check(Trace::open_as(Format::Snapshot, input));
}

/// A PyTorch profile, which is JSON.
pub fn profiler(input: &[u8]) {
    check(Trace::open_as(Format::Profiler, input));
}

/// The rows of RMM's log.
pub fn rmm(input: &[u8]) {
    check(Trace::open_as(Format::Rmm, &[b"Action,Pointer,Size,Stream\n", input].concat()));
}

/// The page of PyTorch's viewer.
pub fn viewer(input: &[u8]) {
    check(Trace::open_as(Format::Viewer, input));
}
