//! The checker itself reaches the schedules and values that the other models count on.

use fencepool::internals::shim::AtomicU32;
use fencepool::internals::shim::Ordering::Relaxed;

use crate::harness::{Model, both, choose, model, reach};

pub const MODELS: &[Model] = &[
    model!(a_write_overtakes_an_earlier_load).reaches(&["before", "between", "after"]),
    model!(relaxed_loads_can_be_stale).reaches(&["stale"]),
    model!(choices_go_both_ways).reaches(&["neither", "one", "both"]),
];

/// loom alone reaches only "after": see the shim's `word.rs`.
fn a_write_overtakes_an_earlier_load() {
    let word = AtomicU32::new(0);
    let look = || word.load(Relaxed);
    let (seen, ()) = both(|| look() + look(), || word.store(look() + 1, Relaxed));
    reach(["after", "between", "before"][seen as usize]);
}

fn relaxed_loads_can_be_stale() {
    let (data, flag) = (AtomicU32::new(0), AtomicU32::new(0));
    let (seen, ()) = both(
        || (flag.load(Relaxed), data.load(Relaxed)),
        || [&data, &flag].into_iter().for_each(|word| word.store(1, Relaxed)),
    );
    if seen == (1, 0) {
        reach("stale");
    }
}

fn choices_go_both_ways() {
    reach(["neither", "one", "both"][usize::from(choose()) + usize::from(choose())]);
}
