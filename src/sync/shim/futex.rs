//! The operating system's monotonic clock and futex.

use core::time::Duration;

use super::AtomicU32;

pub use atomic_wait::wait;

pub fn wake_all(word: &AtomicU32) {
    atomic_wait::wake_all(word);
}

/// Nanoseconds on the clock that `wait_until` uses.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32).as_nanos() as u64
}

/// Sleeps while `word` is `expected`, until `deadline` at the latest. It may return early.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub fn wait_until(word: &AtomicU32, expected: u32, deadline: u64) {
    use rustix::thread::futex;
    let deadline = Duration::from_nanos(deadline);
    let deadline =
        futex::Timespec { tv_sec: deadline.as_secs() as _, tv_nsec: deadline.subsec_nanos() as _ };
    // FUTEX_WAIT_BITSET takes an absolute monotonic time. Each way in which it returns (woken,
    // changed, interrupted, timed out) sends the caller back to the word and the clock.
    let any = core::num::NonZeroU32::MAX;
    let _ = futex::wait_bitset(word, futex::Flags::PRIVATE, expected, Some(&deadline), any);
}

/// Nanoseconds on the clock that `wait_until` uses.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn now() -> u64 {
    super::global!(START: std::time::Instant = std::time::Instant::now());
    START.elapsed().as_nanos() as u64
}

/// Sleeps while `word` is `expected`, until `deadline` at the latest. It may return early.
#[cfg(windows)]
pub fn wait_until(word: &AtomicU32, expected: u32, deadline: u64) {
    #[link(name = "synchronization")]
    unsafe extern "system" {
        fn WaitOnAddress(word: *const u32, expected: *const u32, size: usize, millis: u32) -> i32;
    }
    let left = Duration::from_nanos(deadline.saturating_sub(now()));
    // u32::MAX would mean no deadline.
    let millis = (left.as_millis() + 1).min(u128::from(u32::MAX - 1)) as u32;
    // SAFETY: both pointers are to four live bytes.
    unsafe { WaitOnAddress(word.as_ptr(), &expected, 4, millis) };
}

/// Sleeps a millisecond at most: there is no public timed wait that `atomic_wait`'s wake reaches.
#[cfg(not(any(target_os = "linux", target_os = "android", windows)))]
pub fn wait_until(_word: &AtomicU32, _expected: u32, deadline: u64) {
    let left = Duration::from_nanos(deadline.saturating_sub(now()));
    std::thread::sleep(left.min(Duration::from_millis(1)));
}
