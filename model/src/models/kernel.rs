//! The small parts of the kernel: the inbox, the heap's lock, the pins and the visits.

use fencepool::internals::shim::AtomicU32;
use fencepool::internals::shim::Ordering::Relaxed;
use fencepool::internals::{Inbox, Locked, Pins, Visits};
use fencepool::{Os, Platform};

use crate::harness::{Cell, Model, all_three, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(inbox_push_against_take).reaches(&["lost a race", "took part", "took all"]),
    model!(inbox_with_two_pushers).reaches(&["lost a race", "took part", "took all"]),
    model!(the_lock_has_one_holder).reaches(&["backed off"]),
    model!(try_lock_never_waits).reaches(&["busy", "free"]),
    model!(tear_down_outlasts_a_pin).reaches(&["backed off"]),
    model!(an_exit_follows_each_visit).reaches(&["turned away", "under way", "ended"]),
];

/// An inbox for indices 1 and 2, each with a letter that its pusher writes.
#[derive(Default)]
struct Post {
    inbox: Inbox,
    links: [AtomicU32; 3],
    letters: [Cell; 3],
}

impl Post {
    fn push(&self, index: usize) {
        self.letters[index].set(1);
        self.inbox.push(index as u32, &self.links[index]);
    }

    fn take(&self) -> usize {
        let (mut index, mut count) = (self.inbox.take() as usize, 0);
        while index != 0 {
            assert_eq!(self.letters[index].get(), 1, "{index} came twice");
            self.letters[index].set(2);
            (index, count) = (self.links[index].load(Relaxed) as usize, count + 1);
        }
        count
    }

    fn check(&self, taken: usize) {
        reach(["took none", "took part", "took all"][taken]);
        assert_eq!(taken + self.take(), 2, "an index was lost");
    }
}

fn inbox_push_against_take() {
    let post = Post::default();
    let (taken, ()) = both(|| post.take(), || (1..=2).for_each(|index| post.push(index)));
    post.check(taken);
}

fn inbox_with_two_pushers() {
    let post = Post::default();
    post.check(all_three(|| post.take(), || post.push(1), || post.push(2)).0);
}

type Counter = Locked<u32, <Os as Platform>::Lock>;

fn the_lock_has_one_holder() {
    let counter = Counter::new(Default::default(), 0);
    let add = || counter.lock().with(|count| *count += 1);
    both(add, add);
    assert_eq!(counter.lock().with(|count| *count), 2);
}

fn try_lock_never_waits() {
    let counter = Counter::new(Default::default(), 0);
    let try_add = || counter.try_lock().map(|mut held| held.with(|count| *count += 1)).is_some();
    let (added, ()) = both(try_add, || counter.lock().with(|count| *count += 1));
    reach(if added { "free" } else { "busy" });
    assert_eq!(counter.lock().with(|count| *count), 1 + u32::from(added));
}

fn tear_down_outlasts_a_pin() {
    let (pins, pool) = (Pins::default(), Cell::default());
    let pin = pins.pin(0);
    let tear_down = || {
        pins.drain();
        pool.set(1);
    };
    both(tear_down, || {
        assert_eq!(pool.get(), 0, "the pool has gone");
        drop(pin);
    });
}

/// A call into a GPU's driver, against the exit of the process, which tears the driver down.
fn an_exit_follows_each_visit() {
    let (visits, driver) = (Visits::new(), Cell::default());
    let visit = || {
        match visits.enter() & Visits::FLAGS[0] {
            0 => assert_eq!(driver.get(), 0, "the driver has gone"),
            _ => reach("turned away"),
        }
        visits.leave();
    };
    let exit = || {
        visits.raise(Visits::FLAGS[0]);
        if visits.have_ended() {
            driver.set(1);
            return reach("ended");
        }
        reach("under way");
    };
    both(visit, exit);
}
