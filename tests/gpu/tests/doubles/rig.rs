//! A backend on its double, and the controls of that double.

use std::any::Any;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::task::{Context, Poll, Wake};
use std::time::{Duration, Instant};

use fencepool::backend::cuda::Cuda;
use fencepool::backend::hip::Hip;
use fencepool::backend::{Backend, Memory, Slab, Stream};
use fencepool::gpu::GpuStream;
use fencepool::{Deadline, Device, Pool, PoolBuilder, Queue};
use libloading::Library;

pub const MIB: u64 = 1 << 20;
/// Long enough for anything that is going to happen at all.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// Both vendors' numbers.
pub const OUT_OF_MEMORY: i32 = 2;
pub const ILLEGAL_ADDRESS: i32 = 700;
pub const UNKNOWN: i32 = 999;

const RESOURCES: [&str; 6] =
    ["device_bytes", "host_bytes", "reservations", "events", "streams", "graphs"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Cuda,
    Hip,
}

/// Declares tests that run once on each double.
macro_rules! on_both {
    ($($(#[$attribute:meta])* fn $name:ident($rig:ident) $body:block)*) => {$(
        $(#[$attribute])*
        fn $name($rig: &crate::rig::Rig) $body

        mod $name {
            use crate::rig::{Rig, Vendor};

            #[test]
            fn cuda() {
                super::$name(&Rig::new(Vendor::Cuda));
            }

            #[test]
            fn hip() {
                super::$name(&Rig::new(Vendor::Hip));
            }
        }
    )*};
}
pub(crate) use on_both;

/// Has the doubles to itself. When dropped, it checks that the test gave everything back.
pub struct Rig {
    pub vendor: Vendor,
    library: Library,
    before: [u64; RESOURCES.len()],
    may_leak: Mutex<Vec<&'static str>>,
    _turn: MutexGuard<'static, ()>,
}

/// A kernel that runs until this is dropped.
pub struct Stall<'a>(&'a Rig, *mut u64);

// SAFETY: the pointer is only passed back to the double, which any thread may call.
unsafe impl Send for Stall<'_> {}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.function::<extern "C" fn(*mut u64)>("double_resume")(self.1);
    }
}

fn c(text: &str) -> CString {
    CString::new(text).unwrap()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Runs a future on this thread, and polls it again only when it has been woken.
pub fn block_on<F: Future>(future: F) -> F::Output {
    struct Bell(mpsc::Sender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let ((bell, rung), mut future) = (mpsc::channel(), std::pin::pin!(future));
    let waker = Arc::new(Bell(bell)).into();
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => rung.recv_timeout(PATIENCE).expect("the task was never woken"),
        }
    }
}

pub fn gpu(stream: &dyn Stream) -> &GpuStream {
    (stream as &dyn Any).downcast_ref().unwrap()
}

pub fn finish(queue: &Queue) {
    queue.synchronize(Deadline::after(PATIENCE)).unwrap();
}

/// Enqueues writing `value` to the first word at `address`.
pub fn write(queue: &Queue, address: u64, value: u32) {
    // SAFETY: the double reports an address that is not there.
    unsafe { queue.gpu_stream().unwrap().fill(address, value, 1).unwrap() };
}

/// Where a stream reports what it found. It is pinned, so that the copy does not wait.
pub struct Witness(Arc<dyn Memory>, Slab);

impl Witness {
    /// What the stream found, once it has finished.
    pub fn saw(&self) -> u32 {
        // SAFETY: the slab is pinned, and holds a word.
        unsafe { self.1.host_pointer().unwrap().cast().read_volatile() }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: the double reports a copy that is still pending.
            let _ = unsafe { self.0.release(self.1) };
        }
    }
}

impl Rig {
    /// Enqueues reading the first word at `address`.
    pub fn read(&self, queue: &Queue, address: u64) -> Witness {
        let memory = self.backend(0).memory(fencepool::Properties::HOST).unwrap();
        let slab = memory.allocate(4).unwrap();
        // SAFETY: the double reports an address that is not there.
        unsafe { queue.gpu_stream().unwrap().copy(slab.address().unwrap(), address, 4).unwrap() };
        Witness(memory, slab)
    }

    pub fn new(vendor: Vendor) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // Both start afresh, since a test may use the other too.
        let [cuda, hip] = ["libcuda.so", "libamdhip64.so"].map(|name| {
            // SAFETY: it is the library that the backend loads, and the function has this type.
            unsafe {
                let library = Library::new(name).expect("run these with `./tasks gpu`");
                library.get::<extern "C" fn()>("double_reset").expect("this is not the double")();
                library
            }
        });
        let library = if vendor == Vendor::Cuda { cuda } else { hip };
        let may_leak = Mutex::default();
        let mut rig = Self { vendor, library, before: Default::default(), may_leak, _turn };
        rig.before = RESOURCES.map(|name| rig.count(name));
        rig
    }

    /// A function of the double. `F` has to be its type.
    pub fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: each caller has copied the type from the double's source.
        *unsafe { self.library.get::<F>(name.as_bytes()) }.expect("this is not the double")
    }

    pub fn pick<T>(&self, cuda: T, hip: T) -> T {
        if self.vendor == Vendor::Cuda { cuda } else { hip }
    }

    /// The backend as a user gets it.
    pub fn backend(&self, device: usize) -> Arc<dyn Backend> {
        self.backend_with(device, self.vendor == Vendor::Cuda)
    }

    pub fn backend_with(&self, device: usize, pages: bool) -> Arc<dyn Backend> {
        let cuda = || Cuda::new(device).unwrap();
        let hip = || Hip::new(device).unwrap();
        match self.vendor {
            Vendor::Cuda => Arc::new(if pages { cuda() } else { cuda().with_slabs() }),
            Vendor::Hip => Arc::new(if pages { hip().with_pages() } else { hip() }),
        }
    }

    /// A pool on a device as a user gets it, whose requests give up in the end.
    pub fn pool(&self, device: usize) -> PoolBuilder {
        self.pool_with(device, self.vendor == Vendor::Cuda)
    }

    pub fn pool_with(&self, device: usize, pages: bool) -> PoolBuilder {
        Pool::builder(&self.device(device, pages)).timeout(PATIENCE)
    }

    pub fn device(&self, device: usize, pages: bool) -> Device {
        match (self.vendor, pages) {
            (Vendor::Cuda, true) => Device::new(Cuda::new(device).unwrap()),
            (Vendor::Cuda, false) => Device::new(Cuda::new(device).unwrap().with_slabs()),
            (Vendor::Hip, true) => Device::new(Hip::new(device).unwrap().with_pages()),
            (Vendor::Hip, false) => Device::new(Hip::new(device).unwrap()),
        }
    }

    /// A device whose allocations and uses do not ask whether another library is capturing.
    pub fn trusting_device(&self) -> Device {
        // SAFETY: the tests that use it capture nothing.
        unsafe {
            match self.vendor {
                Vendor::Cuda => Device::new(Cuda::new(0).unwrap().with_announced_captures()),
                Vendor::Hip => Device::new(Hip::new(0).unwrap().with_announced_captures()),
            }
        }
    }

    /// How many calls `work` makes that ask about a capture, and how many others.
    pub fn queries_and_other_calls(&self, work: impl FnOnce()) -> (u64, u64) {
        let before = (self.calls("StreamIsCapturing"), self.calls(""));
        work();
        let queries = self.calls("StreamIsCapturing") - before.0;
        (queries, self.calls("") - before.1 - queries)
    }

    /// The vendor's name for a function that differs only in its prefix.
    fn named(&self, function: &str) -> CString {
        c(&format!("{}{function}", if function.is_empty() { "" } else { self.pick("cu", "hip") }))
    }

    /// How often a function was called, such as `EventRecord`. The empty name counts them all.
    pub fn calls(&self, function: &str) -> u64 {
        let calls = self.function::<extern "C" fn(*const c_char) -> u64>("double_calls");
        calls(self.named(function).as_ptr())
    }

    /// Lets `skip` calls of a function pass, and fails the next.
    pub fn fail(&self, function: &str, skip: u64, code: i32) {
        let fail = self.function::<extern "C" fn(*const c_char, u64, c_int)>("double_fail");
        fail(self.named(function).as_ptr(), skip, code);
    }

    /// Faults device 0, after which nothing on it can be given back.
    pub fn fault(&self) {
        self.may_leak(&RESOURCES);
        self.function::<extern "C" fn(c_int, c_int)>("double_fault")(0, ILLEGAL_ADDRESS);
    }

    pub fn may_leak(&self, resources: &[&'static str]) {
        self.may_leak.lock().unwrap().extend(resources);
    }

    pub fn set(&self, setting: &str, value: u64) {
        self.function::<extern "C" fn(*const c_char, u64)>("double_set")(
            c(setting).as_ptr(),
            value,
        );
    }

    pub fn count(&self, what: &str) -> u64 {
        self.function::<extern "C" fn(*const c_char) -> u64>("double_count")(c(what).as_ptr())
    }

    /// How much of a resource this test has at present.
    pub fn taken(&self, resource: &str) -> u64 {
        let at = RESOURCES.iter().position(|&name| name == resource).unwrap();
        self.count(resource).saturating_sub(self.before[at])
    }

    /// Lets this test take only `bytes` of device 0.
    pub fn limit_memory(&self, bytes: u64) {
        self.set("capacity", self.count("device_0_bytes") + bytes);
    }

    pub fn stall(&self, stream: &dyn Stream) -> Stall<'_> {
        let stall = self.function::<extern "C" fn(*mut c_void) -> *mut u64>("double_stall");
        Stall(self, stall(gpu(stream).handle()))
    }

    /// The contract that `calls` breaks, in the double's words.
    pub fn breach(&self, calls: impl FnOnce()) -> String {
        self.set("tolerate_breaches", 1);
        calls();
        self.set("tolerate_breaches", 0);
        let mut text = [0u8; 256];
        let take = self.function::<extern "C" fn(*mut u8, usize)>("double_take_breach");
        take(text.as_mut_ptr(), text.len());
        CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy().into_owned()
    }

    /// This thread's device. On CUDA it has none at first.
    pub fn current_device(&self) -> Option<usize> {
        let mut device = 0;
        let get = self.pick("double_current_device", "hipGetDevice");
        assert_eq!(self.function::<extern "C" fn(*mut c_int) -> c_int>(get)(&raw mut device), 0);
        usize::try_from(device).ok()
    }

    /// Makes a device current, as the user's own code would. On CUDA the result keeps its context.
    pub fn make_current(&self, device: usize) -> Option<Arc<cudarc::driver::CudaContext>> {
        if self.vendor == Vendor::Cuda {
            return Some(cudarc::driver::CudaContext::new(device).unwrap());
        }
        assert_eq!(self.function::<extern "C" fn(c_int) -> c_int>("hipSetDevice")(device as _), 0);
        None
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let may_leak = self.may_leak.lock().unwrap();
        for resource in RESOURCES.iter().filter(|resource| !may_leak.contains(resource)) {
            eventually(&format!("all {resource} went back"), || self.taken(resource) == 0);
        }
    }
}
