//! Lookups by pointer, against what retires their tables. crossbeam-epoch runs under loom too.

use std::sync::Arc;

use fencepool::internals::{Published, Registry, pin};

use crate::device::{Rig, UNIT, slabs};
use crate::harness::{Cell, Model, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(a_reader_against_a_replacement)
        .preemptions(3)
        .with_crossbeam()
        .reaches(&["the old", "the new"]),
    model!(two_replacements).preemptions(3).with_crossbeam(),
    model!(a_replacement_sees_the_making_of_the_old).with_crossbeam(),
    model!(two_frees_of_one_pointer)
        .preemptions(3)
        .with_crossbeam()
        .reaches(&["the first", "the second"]),
    model!(a_free_against_a_rebuild).preemptions(3).with_crossbeam(),
    model!(a_lookup_against_trim).preemptions(3).with_crossbeam().reaches(&["pooled", "foreign"]),
];

/// Written when it is made and when it is destroyed, so a reader that either overtakes is a race.
struct Table(Cell);

impl Table {
    fn new(value: u64) -> Self {
        let table = Self(Cell::default());
        table.0.set(value);
        table
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.0.set(0);
    }
}

/// Replaces the table, and gives the collector a turn.
fn replace(published: &Published<Table>, value: u64) {
    let guard = pin();
    published.set(Table::new(value), &guard);
    guard.flush();
}

fn a_reader_against_a_replacement() {
    let published = Published::default();
    published.set(Table::new(1), &pin());
    let read = || published.get(&pin()).unwrap().0.get();
    match both(read, || replace(&published, 2)).0 {
        1 => reach("the old"),
        2 => reach("the new"),
        _ => panic!("the table was destroyed under its reader"),
    }
}

/// Each may retire the table that the other made.
fn two_replacements() {
    let published = Published::default();
    both(|| published.set(Table::new(1), &pin()), || published.set(Table::new(2), &pin()));
    assert_ne!(published.get(&pin()).unwrap().0.get(), 0);
}

/// With no reader there is no need to pin, so nothing of crossbeam-epoch's orders the two.
fn a_replacement_sees_the_making_of_the_old() {
    let published = Published::default();
    // SAFETY: nothing reads a table, so one that is replaced can be destroyed at once.
    let set = || published.set(Table::new(1), unsafe { crossbeam_epoch::unprotected() });
    both(set, set);
}

fn two_frees_of_one_pointer() {
    let (registry, buffer) = (Registry::default(), Arc::new(()));
    assert!(registry.insert(UNIT, &buffer));
    let (first, second) = both(|| registry.take(UNIT).is_some(), || registry.take(UNIT).is_some());
    assert_ne!(first, second, "one of them frees it");
    assert_eq!(Arc::strong_count(&buffer), 1);
    reach(if first { "the first" } else { "the second" });
}

/// The second pointer outgrows the table, which is retired while the first is looked up in it.
fn a_free_against_a_rebuild() {
    let (registry, buffer) = (Registry::default(), Arc::new(()));
    assert!(registry.insert(UNIT, &buffer));
    let (freed, held) =
        both(|| registry.take(UNIT).is_some(), || registry.insert(2 * UNIT, &buffer));
    assert!(freed && held && registry.take(UNIT).is_none());
    assert_eq!(Arc::strong_count(&buffer), 2);
}

/// A pointer into a slab that is being given back is an error either way, and says which.
fn a_lookup_against_trim() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let queue = pool.queue().unwrap();
    let stale = rig.allocate(&pool, UNIT).unwrap().memory.address();
    // SAFETY: no buffer is held by its address, so nothing is freed.
    let is_foreign =
        || unsafe { queue.free_raw(stale) }.unwrap_err().to_string().contains("foreign");
    assert!(!is_foreign());
    let (foreign, ()) = both(is_foreign, || pool.trim(0).unwrap());
    reach(if foreign { "foreign" } else { "pooled" });
    assert!(is_foreign());
    rig.finish(&pool);
}
