//! loom's primitives, with a futex and a clock built from them. `model/` drives it.

mod atomic;
pub mod execution;
pub mod futex;
#[cfg(feature = "std")]
mod mutex;
mod repeats;
mod word;

pub use atomic::{AtomicBool, AtomicU32, AtomicU64};
pub use loom::cell::UnsafeCell;
pub use loom::sync::atomic::Ordering;
#[cfg(feature = "std")]
pub use mutex::{MutexGuard, RawCondvar, RawMutex};
pub use std::thread_local;

pub const FULL_SIZE: bool = false;

#[cfg(feature = "std")]
macro_rules! global {
    ($name:ident: $kind:ty = $value:expr) => {
        loom::lazy_static! { static ref $name: $kind = $value; }
    };
}
#[cfg(feature = "std")]
pub(crate) use global;

/// loom never switches threads ahead of a fence, though the order of two `SeqCst` ones matters. A
/// pruned search would not come upon the other order by chance, so there the fence is an access.
pub fn fence(order: Ordering) {
    let fences = execution::with(|all| all.fences.clone()).filter(|_| order == Ordering::SeqCst);
    if let Some((object, traffic)) = fences.as_deref() {
        traffic.step(|| (object.notify_one(), repeats::Access::Fence));
    }
    loom::sync::atomic::fence(order);
}

/// Spinning has no end of schedules, so the thread's next load sleeps until the word has changed.
pub fn back_off(_round: u32) {
    execution::begin_wait();
    execution::reach("backed off");
    execution::with_thread(|thread| thread.backing_off = true);
}

pub mod thread {
    //! loom's threads, counted, and with stacks that the library's frames fit in.

    pub use loom::thread::JoinHandle;

    use super::execution;

    /// It limits what later loads may read, so no schedule is taken for a repeat after it.
    pub fn yield_now() {
        execution::with(|all| all.prunes = false);
        loom::thread::yield_now();
    }

    pub fn spawn<T: Send + 'static>(run: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
        execution::spawn(run)
    }

    #[derive(Debug, Default)]
    pub struct Builder;

    impl Builder {
        pub fn new() -> Self {
            Self
        }

        pub fn name(self, _name: String) -> Self {
            self
        }

        pub fn spawn<T: Send + 'static>(
            self,
            run: impl FnOnce() -> T + Send + 'static,
        ) -> std::io::Result<JoinHandle<T>> {
            execution::reach("started a helper thread");
            Ok(spawn(run))
        }
    }
}
