//! The order of a typed buffer's uses, which are declared before their work is enqueued.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fencepool::internals::conflicts::{Access, Order};
use fencepool::{Deadline, Queue};
use shuttle::sync::Mutex;

use crate::explore::{Scenario, both, scenario, step};
use crate::stage::{Stage, heap, resume_last, stall};

pub const SCENARIOS: &[Scenario] = &[scenario!(two_threads_with_a_half_each)];

/// Both halves are written on one queue, where the two uses merge. Each thread's read ends its own
/// write and closes the epoch, perhaps before the other's write has been enqueued.
fn two_threads_with_a_half_each() {
    let stage = Stage::new(heap(1));
    let [writer, left, right] = stage.queues();
    let order = Mutex::new(Order::born(0..2, writer.now()));
    let write_and_read = |half: u64, reader: &Queue| {
        let declare = |queue, access| {
            order.lock().unwrap().declare_on(queue, &(half..half + 1), access).unwrap();
            step();
        };
        let is_written = Arc::new(AtomicBool::new(false));
        let theirs = is_written.clone();
        declare(&writer, Access::Write);
        let stalled = stall(&writer);
        writer.submit([], move |[]| theirs.store(true, Relaxed)).unwrap();
        declare(reader, Access::Read);
        let read = move || assert!(is_written.load(Relaxed), "a read overtook a write");
        reader.submit([], move |[]| read()).unwrap();
        stalled
    };
    let stalls = both(|| write_and_read(0, &left), || write_and_read(1, &right));
    resume_last(stalls.0);
    resume_last(stalls.1);
    [left, right].iter().for_each(|reader| reader.synchronize(Deadline::NEVER).unwrap());
    stage.finish();
}
