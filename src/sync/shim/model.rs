//! loom's primitives, and a futex built from them.

pub use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
pub use loom::sync::{Mutex as RawMutex, MutexGuard};
pub use loom::thread;

pub const FULL_SIZE: bool = false;

macro_rules! global {
    ($name:ident: $kind:ty = $value:expr) => {
        loom::lazy_static! { static ref $name: $kind = $value; }
    };
}
pub(crate) use global;

pub fn back_off(_round: u32) {
    thread::yield_now();
}

pub mod futex {
    use loom::sync::{Condvar, Mutex};

    use super::{AtomicU32, Ordering};

    super::global!(KERNEL: (Mutex<u64>, Condvar) = (Mutex::new(0), Condvar::new()));

    pub fn now() -> u64 {
        *KERNEL.0.lock().unwrap()
    }

    pub fn wait(word: &AtomicU32, expected: u32) {
        let clock = KERNEL.0.lock().unwrap();
        if word.load(Ordering::Relaxed) == expected {
            drop(KERNEL.1.wait(clock));
        }
    }

    pub fn wait_until(_word: &AtomicU32, _expected: u32, deadline: u64) {
        *KERNEL.0.lock().unwrap() = deadline;
    }

    pub fn wake_all(_word: &AtomicU32) {
        let _clock = KERNEL.0.lock().unwrap();
        KERNEL.1.notify_all();
    }
}
