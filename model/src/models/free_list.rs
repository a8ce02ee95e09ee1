//! The free list: one owner for each index, none lost, and the order of a plain stack.

use std::sync::Mutex;

use fencepool::FreeList;
use fencepool::internals::TaggedStack;
use fencepool::internals::shim::AtomicU32;

use crate::harness::{Cell, Model, all_three, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(pop_and_push).reaches(&["lost a race"]),
    model!(aba).reaches(&["the same index was on top again"]),
    model!(aba_as_the_tag_wraps).reaches(&["the same index was on top again"]),
    model!(three_threads).preemptions(3).reaches(&["lost a race", "empty"]),
    model!(two_pushes_of_one_index),
    model!(a_pop_against_a_stale_link).reaches(&["lost a race"]),
];

#[derive(Clone, Copy, Debug)]
enum Step {
    Pushed(u32),
    Popped(u32),
}

/// A free list, with memory that each index's owner writes, and a log of what took effect.
struct Stack {
    list: TaggedStack,
    links: Vec<AtomicU32>,
    memory: Vec<Cell>,
    /// loom switches threads only ahead of an atomic, so this is in the order of the last step of
    /// each operation: a point between its call and its return.
    log: Mutex<Vec<Step>>,
}

impl Stack {
    fn new(count: u32, tag: u64) -> Self {
        let (links, memory) = (0..count).map(|_| Default::default()).unzip();
        let stack = Self { list: TaggedStack::with_tag(tag), links, memory, log: Mutex::default() };
        (0..count).for_each(|index| stack.push(index));
        stack
    }

    fn push(&self, index: u32) {
        self.memory[index as usize].set(0);
        self.list.push(index, &self.links[index as usize], |_| {});
        self.log.lock().unwrap().push(Step::Pushed(index));
    }

    fn pop(&self) -> Option<u32> {
        let mut tried = None;
        loop {
            let top = self.list.top();
            let Some(index) = top.index() else {
                reach("empty");
                return None;
            };
            if tried.replace(index) == Some(index) {
                reach("the same index was on top again");
            }
            if self.list.try_pop(top, &self.links[index as usize]) {
                assert_eq!(self.memory[index as usize].get(), 0, "{index} has two owners");
                self.memory[index as usize].set(1);
                self.log.lock().unwrap().push(Step::Popped(index));
                return Some(index);
            }
        }
    }

    fn cycle(&self) {
        self.pop().into_iter().for_each(|index| self.push(index));
    }

    /// Empties the list, and replays the log on a plain stack.
    fn check(self, held: usize) {
        let left = std::iter::from_fn(|| self.pop()).take(self.links.len() + 1).count();
        assert_eq!(left + held, self.links.len(), "an index was lost or duplicated");
        let (log, mut plain) = (self.log.into_inner().unwrap(), Vec::new());
        for &step in &log {
            match step {
                Step::Pushed(index) => plain.push(index),
                Step::Popped(index) => assert_eq!(plain.pop(), Some(index), "in {log:?}"),
            }
        }
    }
}

fn pop_and_push() {
    let stack = Stack::new(2, 0);
    // There is an index for each thread, so neither may find the list empty.
    let cycle = || stack.push(stack.pop().unwrap());
    both(cycle, cycle);
    stack.check(0);
}

/// While one thread is about to pop, the other takes two and puts the first back.
fn aba_from(tag: u64) {
    let stack = Stack::new(3, tag);
    let take_two_return_one = || {
        let (first, _kept) = (stack.pop().unwrap(), stack.pop().unwrap());
        stack.push(first);
    };
    both(|| stack.pop().unwrap(), take_two_return_one);
    stack.check(2);
}

fn aba() {
    aba_from(0);
}

fn aba_as_the_tag_wraps() {
    aba_from((1 << 40) - 1);
}

fn three_threads() {
    let stack = Stack::new(2, 0);
    let (kept, ..) = all_three(|| stack.pop(), || stack.cycle(), || stack.cycle());
    stack.check(kept.iter().count());
}

fn drained<const N: usize>(list: &FreeList<N>) -> Vec<usize> {
    let mut all: Vec<_> = std::iter::from_fn(|| list.pop()).take(N + 1).collect();
    all.sort_unstable();
    all
}

fn two_pushes_of_one_index() {
    let list = FreeList::<2>::new();
    let index = list.pop().unwrap();
    let (one, other) = both(|| list.push(index).is_ok(), || list.push(index).is_ok());
    assert_ne!(one, other);
    assert_eq!(drained(&list), [0, 1]);
}

/// The loser may read the mark that the winner leaves in the link.
fn a_pop_against_a_stale_link() {
    let list = FreeList::<2>::new();
    let (kept, ()) = both(|| list.pop().unwrap(), || list.push(list.pop().unwrap()).unwrap());
    assert_eq!(drained(&list), [1 - kept]);
}
