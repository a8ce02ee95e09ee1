//! The operations of real programs, on one stream and on several.

use std::collections::HashMap;

use fencepool::backend::sim::{Pace, Sim};
use fencepool::{Deadline, Member};

use crate::harness::{Figures, batch, race};
use crate::workload::{Allocator, Offset, pool_on};

/// Buffers and events go by slot, and streams by number.
#[derive(Clone, Copy)]
enum Step {
    Alloc { slot: usize, size: u64, on: usize },
    Free { slot: usize, on: usize },
    Record { slot: usize, on: usize },
    Wait { slot: usize, on: usize },
    Finish,
}

#[derive(Default)]
struct Trace {
    steps: Vec<Step>,
    slots: usize,
    streams: usize,
}

impl Trace {
    /// Whatever the trace leaves live is freed at the end, so that it can be repeated.
    fn example(name: &str) -> Self {
        let path = format!("{}/examples/traces/{name}.csv", env!("CARGO_MANIFEST_DIR"));
        let text = std::fs::read_to_string(path).unwrap();
        let (mut trace, mut spare) = (Self::default(), Vec::new());
        let (mut buffers, mut events) = (HashMap::new(), HashMap::new());
        for row in text.lines().skip(1) {
            let [op, id, size, stream] = row.split(',').collect::<Vec<_>>()[..] else {
                panic!("not a row: {row}")
            };
            if op == "sync" {
                trace.steps.push(Step::Finish);
                continue;
            }
            let on: usize = stream.parse().unwrap();
            let slots = if matches!(op, "record" | "wait") { &mut events } else { &mut buffers };
            let slot = *slots.entry(id).or_insert_with(|| spare.pop().unwrap_or(trace.slots));
            (trace.slots, trace.streams) = (trace.slots.max(slot + 1), trace.streams.max(on + 1));
            trace.steps.push(match op {
                "alloc" => Step::Alloc { slot, size: size.parse().unwrap(), on },
                "record" => Step::Record { slot, on },
                "wait" => Step::Wait { slot, on },
                "free" => {
                    spare.extend(slots.remove(id));
                    Step::Free { slot, on }
                }
                _ => panic!("the benchmark does not replay {row}"),
            });
        }
        let mut left: Vec<_> = buffers.into_values().collect();
        left.sort_unstable();
        trace.steps.extend(left.into_iter().map(|slot| Step::Free { slot, on: 0 }));
        // Otherwise the other streams could not reuse what has just been freed.
        trace.steps.extend((trace.streams > 1).then_some(Step::Finish));
        trace
    }

    fn slots<T>(&self) -> Vec<Option<T>> {
        (0..self.slots).map(|_| None).collect()
    }

    /// Runs every step, and returns the time for one allocation and its share of the rest.
    fn timed(&self, mut run: impl FnMut(Step)) -> impl FnMut() -> f64 {
        let count = self.steps.iter().filter(|step| matches!(step, Step::Alloc { .. })).count();
        move || batch(1, || self.steps.iter().for_each(|&step| run(step))) / count as f64
    }

    fn over_offset_allocator(&self) -> f64 {
        let (offset, mut blocks) = (Offset::new(), self.slots());
        let mut theirs = self.timed(|step| match step {
            Step::Alloc { slot, size, .. } => blocks[slot] = Some(offset.alloc(size)),
            Step::Free { slot, .. } => offset.free(blocks[slot].take().unwrap()),
            _ => {}
        });

        let sim = Sim::new();
        sim.set_pace(Pace::WhenAwaited);
        let pool = pool_on(&sim, Member::heap());
        let queues: Vec<_> = (0..self.streams).map(|_| pool.queue().unwrap()).collect();
        let (mut buffers, mut events) = (self.slots(), self.slots());
        let mut ours = self.timed(|step| match step {
            Step::Alloc { slot, size, on } => buffers[slot] = Some(queues[on].alloc(size).unwrap()),
            Step::Free { slot, on } => queues[on].free(buffers[slot].take().unwrap()),
            Step::Record { slot, on } => events[slot] = Some(queues[on].record().unwrap()),
            Step::Wait { slot, on } => queues[on].wait(events[slot].as_ref().unwrap()).unwrap(),
            Step::Finish => queues.iter().for_each(|it| it.synchronize(Deadline::NEVER).unwrap()),
        });
        let [theirs, ours] = race([("offset-allocator", &mut theirs), ("heap", &mut ours)]);
        ours / theirs
    }
}

pub fn both(figures: &mut Figures) {
    for (key, name) in [
        ("trace_vs_offset_allocator", "gpt2-train"),
        ("streams_vs_offset_allocator", "fsdp2-llama"),
    ] {
        figures.add(key, Trace::example(name).over_offset_allocator());
    }
}
