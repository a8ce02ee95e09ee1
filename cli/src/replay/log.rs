//! The device log: what `sim` was asked to do, under the trace's row numbers and stream names.

use std::io::{self, Write};

use fencepool::backend::sim::Call;

use super::figures::Step;
use crate::trace::{Names, Op};

pub(super) struct Log(Box<dyn Write>);

impl Log {
    pub fn start(mut out: Box<dyn Write>, set_up: &[Call]) -> io::Result<Self> {
        writeln!(out, "row,action,address,size,stream,event")?;
        let mut log = Self(out);
        log.row(&Step { number: 0, op: Op::Skip, address: 0, size: 0 }, set_up, &Names::default())?;
        Ok(log)
    }

    /// `sim` numbers streams as they are made, which is also how the trace numbers them.
    pub fn row(&mut self, step: &Step, calls: &[Call], names: &Names) -> io::Result<()> {
        let (out, row) = (&mut self.0, step.number);
        let name = |stream: usize| field(&names.stream(stream as u32));
        for &call in calls {
            match (call, step.op) {
                // The trace's own.
                (Call::Wait { .. }, Op::Wait { .. }) | (Call::Notify { .. }, Op::Sync { .. }) => {}
                (Call::Commit { address, size } | Call::Allocate { address, size }, _) => {
                    writeln!(out, "{row},commit,{address},{size},,")?;
                }
                (Call::Decommit { address, size } | Call::Release { address, size }, _) => {
                    writeln!(out, "{row},decommit,{address},{size},,")?;
                }
                (Call::Retire { address, size }, _) => {
                    writeln!(out, "{row},retire,{address},{size},,")?
                }
                (Call::Remap { address, size }, _) => {
                    writeln!(out, "{row},remap,{address},{size},,")?
                }
                (Call::Unmap { address, size }, _) => {
                    writeln!(out, "{row},unmap,{address},{size},,")?
                }
                (Call::Record { stream, marker }, _) => {
                    writeln!(out, "{row},record,,,{},{marker}", name(stream))?
                }
                (Call::Wait { stream, marker }, _) => {
                    writeln!(out, "{row},wait,,,{},{marker}", name(stream))?
                }
                (Call::Notify { marker }, _) => writeln!(out, "{row},stall,,,,{marker}")?,
                _ => {}
            }
        }
        if step.size > 0 {
            writeln!(out, "{row},place,{},,,", step.address)?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn field(text: &str) -> String {
    if text.contains([',', '"', '\n']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text.to_owned()
    }
}
