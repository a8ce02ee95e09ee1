//! Buffers, where the argument rests on an ordering. `model/schedules` has the rest.

use std::sync::Arc;

use fencepool::{Buffer, Deadline, Device, Member, Pool};

use crate::device::{Rig, UNIT, at_once, slabs};
use crate::harness::{Cell, Model, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(the_last_drop_sees_the_other),
    model!(a_shrink_sees_the_last_drop).reaches(&["shrunk", "refused"]),
    model!(a_free_elsewhere_against_the_wait_for_its_birth).reaches(&["waited", "inherited"]),
    model!(the_host_sees_what_a_closure_wrote).preemptions(3).spurious_wakes(0).reaches(&["slept"]),
];

/// Only the reference count tells the last handle that the other was dropped at home, where a kernel
/// came after the birth.
fn the_last_drop_sees_the_other() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let (home, other) = (pool.queue().unwrap(), pool.queue().unwrap());
    let buffer = home.alloc(UNIT).unwrap();
    let twin = buffer.clone();
    home.record().unwrap();
    rig.kernel(&home, &buffer);
    both(|| other.free(twin), || drop(buffer));
    drop(rig.alloc(&other, at_once(1)).unwrap());
    rig.finish(&pool);
}

/// Only the reference count tells a shrink of the epoch in which the other handle's kernel runs.
fn a_shrink_sees_the_last_drop() {
    let (rig, pool) = Rig::new(Member::heap(), 1);
    let queue = pool.queue().unwrap();
    let mut buffer = queue.alloc_growable(UNIT).unwrap();
    queue.resize(&mut buffer, UNIT).unwrap();
    let twin = Buffer::clone(&buffer);
    let use_in_a_new_epoch = || {
        queue.record().unwrap();
        rig.kernel(&queue, &twin);
        drop(twin);
    };
    let (shrunk, ()) = both(|| queue.resize(&mut buffer, 0), use_in_a_new_epoch);
    reach(if shrunk.is_ok() { "shrunk" } else { "refused" });
    pool.trim(0).unwrap();
    assert_eq!(rig.committed_units(), 1, "the kernel has not run");
    drop(buffer);
    rig.finish(&pool);
}

/// The open epoch is read relaxed. If the free finds its queue ordered after the birth, that read
/// must not be from ahead of the wait, where an event has closed it.
fn a_free_elsewhere_against_the_wait_for_its_birth() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let [home, other, third] = [(); 3].map(|()| pool.queue().unwrap());
    drop(rig.alloc(&home, UNIT));
    let (buffer, born) = (home.alloc(UNIT).unwrap(), home.record().unwrap());
    let close_and_wait = || {
        let early = other.record().unwrap();
        other.wait(&born).unwrap();
        early
    };
    third.wait(&both(close_and_wait, || other.free(buffer)).0).unwrap();
    drop(rig.alloc(&third, at_once(1)).unwrap());
    reach(if pool.stats().waits == 1 { "inherited" } else { "waited" });
    rig.finish(&pool);
}

/// The host backend's worker publishes a closure's writes, by whichever path the host hears of it.
fn the_host_sees_what_a_closure_wrote() {
    let pool = Pool::builder(&Device::host()).member(Member::direct()).build().unwrap();
    let (queue, cell) = (pool.queue().unwrap(), Arc::<Cell>::default());
    let (buffer, theirs) = (queue.alloc(UNIT).unwrap(), cell.clone());
    queue.submit([&buffer], move |_| theirs.set(1)).unwrap();
    assert_eq!(buffer.read_bytes(Deadline::NEVER, |_| cell.get()).unwrap(), 1);
}
