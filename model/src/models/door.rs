//! The door that keeps safe code off the memory of a pool that sleeps.

use std::sync::Arc;

use fencepool::Contents;
use fencepool::internals::{Against, Door, Veto};

use crate::harness::{Cell, Model, both, model, reach};

pub const MODELS: &[Model] =
    &[model!(a_sleep_follows_the_work_under_a_veto).reaches(&["shut", "vetoed"])];

fn a_sleep_follows_the_work_under_a_veto() {
    let (door, memory) = (Arc::new(Door::default()), Cell::default());
    let veto = Veto::new(&door, Against::Sleep);
    let sleep = || {
        let is_shut = door.shut(Some(Contents::Keep)).is_ok();
        assert!(!is_shut || memory.get() == 1, "the pool sleeps under the work");
        reach(if is_shut { "shut" } else { "vetoed" });
    };
    both(sleep, || {
        memory.set(1);
        drop(veto);
    });
}
