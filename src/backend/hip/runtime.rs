//! Loading libamdhip64, and reading its errors.
#![allow(non_upper_case_globals)]

use std::ffi::{CStr, OsStr};
use std::sync::{Once, OnceLock};

use super::api::*;
use crate::backend::gpu::driver::{Call, Refusal, out};
use crate::backend::gpu::library::Loaded;
use crate::backend::gpu::process;
use crate::{Error, ErrorKind, Result};

/// Names the one file to load, in place of the search.
const OVERRIDE: &str = "FENCEPOOL_HIP_LIBRARY";

const NAMES: &[&str] = if cfg!(windows) {
    &["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"]
} else {
    &["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"]
};

/// What `hipRuntimeGetVersion` gives for 6.0.
const VERSION_6: i32 = 60_000_000;

#[derive(Debug)]
pub struct Runtime {
    pub core: Core,
    pub paging: Result<Paging>,
    pub devices: i32,
}

/// Calls the runtime, and names the function if it fails. It needs an `unsafe` block.
macro_rules! call {
    ($runtime:expr, $name:ident($($argument:expr),*)) => {
        call!($runtime, $runtime.core, $name($($argument),*))
    };
    ($runtime:expr, $table:expr, $name:ident($($argument:expr),*)) => {
        $runtime.check(stringify!($name), ($table.$name)($($argument),*))
    };
}
pub(super) use call;

/// The names under which the process has a runtime already. Its streams mean nothing to another.
fn resident() -> impl Iterator<Item = &'static &'static str> {
    NAMES.iter().filter(|name| {
        #[cfg(target_os = "linux")]
        {
            use libloading::os::unix::{Library, RTLD_LAZY};
            const RTLD_NOLOAD: i32 = 4;
            // SAFETY: with this flag nothing is loaded, so no initialiser runs.
            unsafe { Library::open(Some(**name), RTLD_LAZY | RTLD_NOLOAD).is_ok() }
        }
        #[cfg(not(target_os = "linux"))]
        name.is_empty()
    })
}

impl Runtime {
    /// Loads and starts the runtime, once.
    pub fn get() -> Result<&'static Self> {
        static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
        process::check()?;
        // On a thread of its own, so that an error which this one has yet to read stays.
        let start = || match std::thread::Builder::new().spawn(Self::start).map(|it| it.join()) {
            Ok(Ok(started)) => started,
            _ => Err(Error::fixed(ErrorKind::Failed, "no thread could start the HIP runtime")),
        };
        RUNTIME.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    fn start() -> Result<Self> {
        static GUARD: Once = Once::new();
        let library = match std::env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
            Some(path) => Loaded::first("HIP", &[&path]),
            None => {
                Loaded::first("HIP", &resident().chain(NAMES).map(OsStr::new).collect::<Vec<_>>())
            }
        }?;
        let mut this =
            Self { core: Core::load(&library)?, paging: Paging::load(&library), devices: 0 };
        // SAFETY: each function gets room for its result.
        let started = unsafe {
            call!(this, hipInit(0)).and_then(|()| {
                let devices = out(0, |count| call!(this, hipGetDeviceCount(count)))?;
                Ok((devices, out(0, |version| call!(this, hipRuntimeGetVersion(version)))?))
            })
        };
        let (devices, version) = started.map_err(|refusal| library.unusable(refusal))?;
        this.devices = devices;
        if version < VERSION_6 {
            this.paging = Err(Error::fixed(ErrorKind::Unsupported, "pages need HIP 6 or later"));
        }
        process::guard(&GUARD);
        Ok(this)
    }

    /// Clears the thread's last error, or the user's next check of a launch would find ours.
    pub fn clear_error(&self) {
        // SAFETY: it has no arguments.
        unsafe { (self.core.hipGetLastError)() };
    }

    pub fn check(&self, function: &str, code: hipError_t) -> Call {
        let (kind, sticky) = match code {
            hipSuccess => return Ok(()),
            hipErrorOutOfMemory => (ErrorKind::OutOfMemory, false),
            hipErrorNotSupported => (ErrorKind::Unsupported, false),
            hipErrorNotInitialized | hipErrorDeinitialized => (ErrorKind::Unavailable, false),
            hipErrorECCNotCorrectable
            | hipErrorIllegalAddress
            | hipErrorLaunchTimeOut
            | hipErrorAssert
            | hipErrorLaunchFailure => (ErrorKind::Failed, true),
            _ => (ErrorKind::Failed, false),
        };
        self.clear_error();
        // SAFETY: it returns a string that it never frees.
        let name = unsafe {
            let name = (self.core.hipGetErrorName)(code);
            if name.is_null() { c"an unnamed error" } else { CStr::from_ptr(name) }
        };
        Err(Refusal::new(function, &name.to_string_lossy(), code, kind, sticky))
    }
}
