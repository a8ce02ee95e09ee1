//! The command's readers. Any bytes give either an error that says something, or rows that hang
//! together.

use std::collections::BTreeSet;

use fencepool_cli::Result;
use fencepool_cli::trace::{Format, Op, Row, limits, parse, parse_as};

fn check(rows: Result<Vec<Row>>) {
    let rows = match rows {
        Ok(rows) => rows,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    let (mut live, mut recorded) = (BTreeSet::new(), BTreeSet::new());
    for row in rows {
        let consistent = match row.op {
            Op::Alloc { buffer, size, .. } => size <= limits::SIZE && live.insert(buffer),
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
    check(parse(input));
}

/// A PyTorch memory snapshot, which is a pickle.
pub fn snapshot(input: &[u8]) {
    check(parse_as(Format::Snapshot, input));
}

/// A PyTorch profile, which is JSON.
pub fn profiler(input: &[u8]) {
    check(parse_as(Format::Profiler, input));
}
