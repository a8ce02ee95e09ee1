//! Atomics that let the scheduler switch threads ahead of each access.

use std::cell::Cell;
pub use std::sync::atomic::Ordering;

use super::schedule::step;

pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;

#[derive(Debug, Default)]
pub struct Atomic<T: Copy>(Cell<T>);

pub fn fence(_: Ordering) {}

impl<T: Copy + PartialEq> Atomic<T> {
    pub fn new(value: T) -> Self {
        Self(Cell::new(value))
    }

    fn update(&self, change: impl FnOnce(T) -> T) -> T {
        step();
        self.0.replace(change(self.0.get()))
    }

    pub fn load(&self, _: Ordering) -> T {
        self.update(|old| old)
    }

    pub fn store(&self, new: T, _: Ordering) {
        self.update(|_| new);
    }

    pub fn swap(&self, new: T, _: Ordering) -> T {
        self.update(|_| new)
    }

    pub fn compare_exchange(&self, expected: T, new: T, _: Ordering, _: Ordering) -> Result<T, T> {
        let old = self.update(|old| if old == expected { new } else { old });
        if old == expected { Ok(old) } else { Err(old) }
    }
}

impl AtomicU32 {
    pub fn fetch_add(&self, more: u32, _: Ordering) -> u32 {
        self.update(|old| old.wrapping_add(more))
    }

    pub fn fetch_sub(&self, less: u32, _: Ordering) -> u32 {
        self.update(|old| old.wrapping_sub(less))
    }
}

/// The kernel's constructors need not be `const` here.
macro_rules! const_fn {
    ($function:item) => {
        $function
    };
}
pub(crate) use const_fn;
