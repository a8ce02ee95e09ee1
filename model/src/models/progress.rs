//! A timeline's progress: what it makes visible, and whom it wakes.

use std::sync::Arc;

use fencepool::internals::{Completed, Kind, Table, wait_until};
use fencepool::{Deadline, Error, ErrorKind};

use crate::harness::{Cell, Model, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(completion_publishes_the_work).reaches(&["complete", "under way"]),
    model!(a_failed_timeline_shows_its_last_epoch).reaches(&["failed"]),
    model!(watch_against_advance).spurious_wakes(0).reaches(&["slept"]),
    model!(wait_against_failure).spurious_wakes(0).reaches(&["slept"]),
    model!(a_stale_free_does_not_name_the_next_tenant).reaches(&["handed on"]),
];

fn completion_publishes_the_work() {
    let (completed, memory) = (Completed::default(), Cell::default());
    let reuse = || match completed.epoch() {
        0 => reach("under way"),
        _ => {
            reach("complete");
            memory.set(2);
        }
    };
    both(reuse, || {
        memory.set(1);
        completed.advance(1);
    });
}

/// Or memory that had completed would be reported as quarantined.
fn a_failed_timeline_shows_its_last_epoch() {
    let completed = Completed::default();
    let look = || {
        if completed.has_failed() {
            reach("failed");
            assert_eq!(completed.epoch(), 1);
        }
    };
    both(look, || {
        completed.advance(1);
        completed.fail();
        completed.advance(2);
    });
}

/// As a refused request does: look, and only then ask to be told.
fn watch_against_advance() {
    let ((_, slot), pool) = (Table::claim(Kind::Queue).unwrap(), Arc::default());
    let look = || {
        let complete = slot.completed.epoch() >= 1;
        if !complete {
            slot.watch(1, &pool);
        }
        complete.then_some(())
    };
    both(|| wait_until(&pool, Deadline::NEVER, look), || slot.advance(1));
}

fn wait_against_failure() {
    let (_, slot) = Table::claim(Kind::Queue).unwrap();
    let fail = || slot.fail(1, Error::new(ErrorKind::Failed, "unplugged"));
    let (waited, ()) = both(|| slot.wait(1, Deadline::NEVER), fail);
    assert!(waited.unwrap_err().to_string().contains("unplugged"));
}

/// A buffer that outlives its queue is freed while another queue takes over the slot.
fn a_stale_free_does_not_name_the_next_tenant() {
    let (timeline, slot) = Table::claim(Kind::Queue).unwrap();
    slot.advance(1);
    Table::vacate(timeline);
    let free = || {
        assert_eq!(slot.until_now(1), 1);
        if !slot.is_tenant(1) {
            reach("handed on");
        }
    };
    both(free, || Table::claim(Kind::Queue).unwrap().1.open_next());
}
