//! The cheapest platform, so that the counts are the pools' own.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use fencepool::{Deadline, Lock, Platform};

pub struct Bare;

impl Platform for Bare {
    type Lock = Spin;

    fn now() -> u64 {
        0
    }

    fn wait(_word: &AtomicU32, _expected: u32, _deadline: Deadline) {}

    fn wake_all(_word: &AtomicU32) {}
}

#[derive(Default)]
pub struct Spin(AtomicBool);

// SAFETY: the swap admits one holder, and its Acquire pairs with the Release in `unlock`.
unsafe impl Lock for Spin {
    fn lock(&self) {
        while !self.try_lock() {}
    }

    fn try_lock(&self) -> bool {
        !self.0.swap(true, Acquire)
    }

    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}
