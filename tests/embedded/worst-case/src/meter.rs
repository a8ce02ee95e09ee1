//! Counting instructions with callgrind, which is switched on only around the calls that count.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::path::Path;

const DUMP: usize = 0x4354_0003;
const TOGGLE_COLLECTION: usize = 0x4354_0002;
const START_INSTRUMENTATION: usize = 0x4354_0004;
const STOP_INSTRUMENTATION: usize = 0x4354_0005;

/// Of a long series of calls, this many are counted at each end.
const ENDS: u64 = 600;

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn ask_valgrind(request: usize, argument: usize) {
    let words = [request, argument, 0, 0, 0, 0];
    // SAFETY: the rotations add up to two whole turns, so outside valgrind this does nothing.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") 0usize => _,
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
compile_error!("this benchmark speaks to valgrind in x86-64 instructions");

/// Counts the series of calls that a pattern ends with.
pub struct Meter {
    label: CString,
    calls: u64,
    /// The length of the series, from an earlier run. Without it, nothing is counted.
    expected: Option<u64>,
}

impl Meter {
    pub fn new(label: usize, expected: Option<u64>) -> Self {
        Self { label: CString::new(label.to_string()).expect("digits"), calls: 0, expected }
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    fn counts(&self, call: u64) -> bool {
        self.expected.is_some_and(|all| call < all && (call < ENDS || all - call <= ENDS))
    }

    #[inline(never)]
    pub fn call<R>(&mut self, operation: impl FnOnce() -> R) -> R {
        let call = self.calls;
        self.calls += 1;
        if !self.counts(call) {
            return operation();
        }
        ask_valgrind(START_INSTRUMENTATION, 0);
        ask_valgrind(TOGGLE_COLLECTION, 0);
        let result = std::hint::black_box(std::hint::black_box(operation)());
        ask_valgrind(TOGGLE_COLLECTION, 0);
        ask_valgrind(DUMP, self.label.as_ptr().expose_provenance());
        if !self.counts(self.calls) {
            ask_valgrind(STOP_INSTRUMENTATION, 0);
        }
        result
    }
}

/// The most instructions that one call took, for each label in callgrind's output.
pub fn worst(output: &Path) -> std::io::Result<BTreeMap<usize, u64>> {
    let (mut worst, mut label) = (BTreeMap::new(), None);
    for line in std::fs::read_to_string(output)?.lines() {
        if let Some(text) = line.strip_prefix("desc: Trigger: Client Request: ") {
            label = text.trim().parse().ok();
        } else if let Some(total) = line.strip_prefix("totals: ")
            && let Some((label, total)) = label.take().zip(total.trim().parse::<u64>().ok())
        {
            worst.entry(label).and_modify(|most| *most = total.max(*most)).or_insert(total);
        }
    }
    Ok(worst)
}
