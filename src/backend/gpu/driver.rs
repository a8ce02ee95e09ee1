//! The calls that CUDA and HIP have in common, with no policy.

use std::any::Any;
use std::ffi::c_void;
use std::fmt::Debug;
use std::ptr::{self, NonNull};

use crate::{Error, ErrorKind};

/// A driver's name for a stream, an event, a graph or a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub *mut c_void);

// SAFETY: both drivers let any thread use a handle, and nothing here looks behind one.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

/// A call that did not succeed.
#[derive(Debug)]
pub struct Refusal {
    pub error: Error,
    /// The device has faulted, and nothing on it will complete any more.
    pub sticky: bool,
}

pub type Call<T = ()> = Result<T, Refusal>;

impl Refusal {
    pub fn new(call: &str, name: &str, code: i32, kind: ErrorKind, sticky: bool) -> Self {
        Self { error: Error::new(kind, format_args!("{call} failed: {name} ({code})")), sticky }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, sticky: false }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

/// What a device can do, and where its driver differs from the other.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub vendor: &'static str,
    pub ordinal: i32,
    /// The granularity of virtual memory, if there is any.
    pub page_size: Option<u64>,
    /// Managed memory that the CPU may touch while kernels run.
    pub managed: bool,
    pub wait_value: bool,
    /// Whether a network card can register slabs, and pages.
    pub rdma: (bool, bool),
    /// HIP waits for the whole device when it unmaps a page.
    pub unmapping_waits: bool,
    /// HIP leaves it undefined to record an event whose last record is pending.
    pub records_over_pending: bool,
    /// HIP follows an event's pointer to the stream that recorded it, destroyed or not.
    pub events_need_stream: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pinned,
    WriteCombined,
    Managed,
}

/// A word that the host writes and a stream can wait for.
#[derive(Debug)]
pub struct Word {
    pub host: NonNull<u64>,
    pub device: u64,
}

// SAFETY: the memory belongs to no thread, and the host only touches it atomically.
unsafe impl Send for Word {}

/// A capture that is under way, and has not been broken.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// No other capture of the process has it.
    pub id: u64,
    pub graph: Handle,
}

pub type HostFunction = Box<dyn FnOnce() + Send>;

/// One device of one driver. Unless it says otherwise, a method from `relax` on needs the device entered.
///
/// The caller of an `unsafe` method passes live handles and addresses of this driver, and keeps
/// the contract of the driver call that the method is named for.
pub trait Driver: Any + Debug + Send + Sync {
    fn abilities(&self) -> Abilities;
    /// Whether this thread has an error that the user has yet to read, and that a call would erase.
    fn has_unread_error(&self) -> bool;
    /// Makes the device current on this thread. The result is for `leave`.
    fn enter(&self) -> Call<i32>;
    fn leave(&self, previous: i32);
    /// Exempts this thread from the rules of any capture. The result is for `restrict`.
    fn relax(&self) -> Call<u32>;
    fn restrict(&self, previous: u32);

    fn total_memory(&self) -> Call<u64>;
    /// Lets this device's kernels touch the slabs of `owner`, which is another of the same driver.
    fn reach_peer(&self, owner: &dyn Driver) -> Call;
    /// Returns what `free` takes: the host's address if the memory has one.
    fn allocate(&self, kind: Kind, size: usize) -> Call<u64>;
    unsafe fn pinned_address(&self, host: u64) -> Call<u64>;
    unsafe fn free(&self, kind: Kind, at: u64) -> Call;
    /// Some words, of any value. They last as long as the device is in use.
    fn words(&self) -> Call<Vec<Word>>;

    fn reserve(&self, size: usize, alignment: usize) -> Call<u64>;
    unsafe fn unreserve(&self, at: u64, size: usize) -> Call;
    fn create_page(&self, size: usize) -> Call<u64>;
    unsafe fn release_page(&self, page: u64) -> Call;
    unsafe fn map(&self, at: u64, size: usize, page: u64) -> Call;
    unsafe fn set_access(&self, at: u64, size: usize, devices: &[i32]) -> Call;
    unsafe fn unmap(&self, at: u64, size: usize) -> Call;

    fn create_stream(&self) -> Call<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle) -> Call;
    /// It has no deadline, so it is only for a stream that waits for no other.
    unsafe fn synchronize(&self, stream: Handle) -> Call;
    fn create_event(&self) -> Call<Handle>;
    unsafe fn destroy_event(&self, event: Handle) -> Call;
    unsafe fn record(&self, event: Handle, stream: Handle) -> Call;
    unsafe fn query(&self, event: Handle) -> Call<bool>;
    unsafe fn wait(&self, stream: Handle, event: Handle) -> Call;
    /// The stream waits until the word is at least `value`.
    unsafe fn wait_value(&self, stream: Handle, word: u64, value: u64) -> Call;

    unsafe fn fill(&self, stream: Handle, at: u64, value: u32, count: usize) -> Call;
    unsafe fn copy(&self, stream: Handle, to: u64, from: u64, size: usize) -> Call;
    /// The driver passes `function` to [`run_host_function`], at most once.
    unsafe fn call_host(&self, stream: Handle, function: *mut HostFunction) -> Call;

    /// Whether work enqueued now would join, or break, a capture. Only the null stream needs the
    /// device entered.
    unsafe fn is_capturing(&self, stream: Handle) -> Call<bool>;
    unsafe fn capture(&self, stream: Handle) -> Call<Option<Capture>>;
    /// The driver passes `function` to [`run_host_function`] once the graph and those made from it
    /// have been destroyed and have run, or never.
    unsafe fn after_graph(&self, graph: Handle, function: *mut HostFunction) -> Call;
    /// Begins a capture that restricts only the calling thread.
    unsafe fn begin_capture(&self, stream: Handle) -> Call;
    unsafe fn end_capture(&self, stream: Handle) -> Call<Handle>;
    unsafe fn instantiate(&self, graph: Handle) -> Call<Handle>;
    unsafe fn destroy_graph(&self, graph: Handle) -> Call;
    unsafe fn launch(&self, executable: Handle, stream: Handle) -> Call;
    unsafe fn destroy_executable(&self, executable: Handle) -> Call;
}

/// Calls a function with a place for its result.
pub fn out<T>(mut value: T, call: impl FnOnce(*mut T) -> Call) -> Call<T> {
    call(&raw mut value)?;
    Ok(value)
}

/// Calls a function with a place for the handle that it makes.
pub fn handle<T>(call: impl FnOnce(*mut *mut T) -> Call) -> Call<Handle> {
    out(ptr::null_mut(), call).map(|made| Handle(made.cast()))
}

/// Calls a function with a place for the pointer that it returns.
pub fn address(call: impl FnOnce(*mut *mut c_void) -> Call) -> Call<u64> {
    out(ptr::null_mut(), call).map(|at| at.expose_provenance() as u64)
}

pub fn pointer<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// # Safety
///
/// `function` is a boxed [`HostFunction`], which this call takes over.
pub unsafe extern "C" fn run_host_function(function: *mut c_void) {
    // SAFETY: the pointer came from `Box::into_raw`, and the driver runs a host function once.
    let function = unsafe { Box::from_raw(function.cast::<HostFunction>()) };
    // A panic may not unwind into the driver. The panic hook has already reported it.
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(function));
}
