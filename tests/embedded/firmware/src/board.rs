//! Start-up, a timer and fencepool's `Platform` for a bare Cortex-M4 with one thread.

use core::arch::{asm, naked_asm};
use core::ffi::CStr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use fencepool::{Deadline, Lock, Platform};

const WATCHDOG: *mut u32 = 0x4000_8000 as *mut u32;

static TICKS: AtomicU32 = AtomicU32::new(0);
static ON_TICK: AtomicPtr<&(dyn Fn() + Sync)> = AtomicPtr::new(core::ptr::null_mut());

#[used]
#[unsafe(link_section = ".vectors")]
static VECTORS: [extern "C" fn(); 15] = {
    let mut vectors = [fault as extern "C" fn(); 15];
    (vectors[0], vectors[1], vectors[14]) = (reset, bark, tick);
    vectors
};

/// Turns the floating-point unit on before any compiled code can use its registers.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn reset() {
    naked_asm!("ldr r0, =0xe000ed88", "mov r1, #0xf00000", "str r1, [r0]", "dsb", "isb", "b {}", sym start)
}

extern "C" fn start() {
    // SAFETY: these are the watchdog's load and control registers, which nothing else uses.
    unsafe {
        WATCHDOG.write_volatile(1_000_000);
        WATCHDOG.add(2).write_volatile(1);
    }
    set_period(25_000);
    exit(crate::main());
}

/// Sets the cycles between the timer's interrupts, counted from now.
pub fn set_period(cycles: u32) {
    let systick = 0xe000_e010 as *mut u32;
    // SAFETY: these are SysTick's reload, count and control registers, and the bit that clears its
    // pending interrupt. Nothing else uses them.
    unsafe {
        systick.add(1).write_volatile(cycles);
        systick.add(2).write_volatile(0);
        systick.write_volatile(0b111);
        (0xe000_ed04 as *mut u32).write_volatile(1 << 25);
    }
}

extern "C" fn fault() {
    exit(Err(c"the processor faulted"));
}

extern "C" fn bark() {
    exit(Err(c"an interrupt handler never returned"));
}

extern "C" fn tick() {
    // SAFETY: a write to this register restarts the watchdog.
    unsafe { WATCHDOG.add(3).write_volatile(1) };
    TICKS.fetch_add(1, Relaxed);
    // SAFETY: `with_interrupt` keeps it alive, and cannot go on while this handler runs.
    // Acquire: pairs with the first store there.
    if let Some(handler) = unsafe { ON_TICK.load(Acquire).as_ref() } {
        handler();
    }
}

/// Runs `body` while the timer's interrupt calls `handler`.
pub fn with_interrupt<R>(mut handler: &(dyn Fn() + Sync), body: impl FnOnce() -> R) -> R {
    // Release: pairs with `tick`.
    ON_TICK.store((&raw mut handler).cast(), Release);
    let result = body();
    // Acquire: keeps the end of the handler's borrows after this.
    ON_TICK.swap(core::ptr::null_mut(), Acquire);
    result
}

/// Calls the emulator or debugger, by semihosting.
fn host(operation: u32, argument: usize) {
    // SAFETY: the calls that this program makes only read their argument.
    unsafe { asm!("bkpt 0xab", inout("r0") operation => _, in("r1") argument) };
}

pub fn print(text: &CStr) {
    host(0x04, text.as_ptr().expose_provenance());
}

pub fn print_number(number: usize) {
    if number >= 10 {
        print_number(number / 10);
    }
    let digit = b'0' + (number % 10) as u8;
    host(0x03, (&raw const digit).expose_provenance());
}

pub fn exit(result: Result<(), &CStr>) -> ! {
    print(result.err().unwrap_or(c"every step passed"));
    print(c"\n");
    loop {
        host(0x18, if result.is_ok() { 0x20026 } else { 0x20023 });
    }
}

pub struct Board;

impl Platform for Board {
    type Lock = Flag;

    fn now() -> u64 {
        TICKS.load(Relaxed).into()
    }

    /// Any interrupt ends the sleep, so the timer's does in time for the deadline.
    fn wait(word: &AtomicU32, expected: u32, _deadline: Deadline) {
        // SAFETY: only the one thread waits, with interrupts on. One that arrives while they are
        // masked stays pending, and `wfi` then returns at once.
        unsafe {
            asm!("cpsid i");
            if word.load(Relaxed) == expected {
                asm!("wfi");
            }
            asm!("cpsie i");
        }
    }

    /// The interrupt that signals has woken the core already.
    fn wake_all(_word: &AtomicU32) {}
}

/// Never contended: there is one thread, and handlers make no call that takes it.
#[derive(Default)]
pub struct Flag(AtomicBool);

impl Flag {
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }
}

// SAFETY: the swap admits one holder, and its Acquire pairs with the Release in `unlock`.
unsafe impl Lock for Flag {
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
