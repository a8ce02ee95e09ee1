//! Loading libcuda, and reading its errors.

use std::ffi::{CStr, OsStr};
use std::ptr;
use std::sync::{Once, OnceLock};

use super::api::*;
use crate::backend::gpu::driver::{Call, Refusal, out};
use crate::backend::gpu::library::Loaded;
use crate::backend::gpu::process;
use crate::{Error, ErrorKind, Result};

/// The driver's own name comes first, since the other may be the toolkit's stub.
const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

/// What cudarc calls for the contexts, streams and events that this backend asks of it, beyond
/// [`Api`]. It would panic if one were missing.
const FOR_CUDARC: &[&str] = &["cuGetErrorString", "cuCtxSynchronize"];

#[derive(Debug)]
pub struct Runtime {
    pub api: Api,
    extras: Result<Extras>,
    pub devices: i32,
}

/// Calls the driver, and names the function if it fails. It needs an `unsafe` block.
macro_rules! call {
    ($runtime:expr, extras.$name:ident($($argument:expr),*)) => {
        $runtime.check(stringify!($name), ($runtime.extras()?.$name)($($argument),*))
    };
    ($runtime:expr, $name:ident($($argument:expr),*)) => {
        $runtime.check(stringify!($name), ($runtime.api.$name)($($argument),*))
    };
}
pub(super) use call;

impl Runtime {
    /// Loads and starts the driver, once.
    pub fn get() -> Result<&'static Self> {
        static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
        static GUARD: Once = Once::new();
        process::check()?;
        let start = || Self::start(NAMES.iter(), &[]).inspect(|_| process::guard(&GUARD));
        RUNTIME.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// Checks the library that cudarc finds, which tries the names the other way round. Call it after
    /// [`get`](Self::get): once the stub is loaded, it answers to the driver's name too.
    pub fn check_cudarc() -> Result<()> {
        static CHECKED: OnceLock<Result<()>> = OnceLock::new();
        CHECKED.get_or_init(|| Self::start(NAMES.iter().rev(), FOR_CUDARC).map(drop)).clone()
    }

    fn start(names: impl Iterator<Item = &'static &'static str>, more: &[&str]) -> Result<Self> {
        let library = Loaded::first("CUDA", &names.map(OsStr::new).collect::<Vec<_>>())?;
        let mut this =
            Self { api: Api::load(&library)?, extras: Extras::load(&library), devices: 0 };
        // SAFETY: the pointers are not used, and the count gets room for its result.
        unsafe {
            more.iter().try_for_each(|name| library.function::<*const ()>(name).map(drop))?;
            let code = (this.api.cuInit)(0);
            if code == CUDA_ERROR_STUB_LIBRARY {
                let text = format!(
                    "{} is the CUDA toolkit's stub, and not the driver: take the toolkit's `stubs` \
                     folder off the library path",
                    library.name
                );
                return Err(Error::new(ErrorKind::Unavailable, text));
            }
            let devices = (this.check("cuInit", code))
                .and_then(|()| out(0, |count| call!(this, cuDeviceGetCount(count))));
            this.devices = devices.map_err(|refusal| library.unusable(refusal))?;
        }
        Ok(this)
    }

    pub fn extras(&self) -> Result<&Extras> {
        self.extras.as_ref().map_err(Clone::clone)
    }

    #[inline]
    pub fn check(&self, function: &str, code: CUresult) -> Call {
        if code == CUDA_SUCCESS { Ok(()) } else { Err(self.refusal(function, code)) }
    }

    #[cold]
    pub fn refusal(&self, function: &str, code: CUresult) -> Refusal {
        let (kind, sticky) = match code {
            CUDA_ERROR_OUT_OF_MEMORY => (ErrorKind::OutOfMemory, false),
            CUDA_ERROR_NOT_SUPPORTED | CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => {
                (ErrorKind::Unsupported, false)
            }
            CUDA_ERROR_NOT_INITIALIZED
            | CUDA_ERROR_DEINITIALIZED
            | CUDA_ERROR_DEVICE_UNAVAILABLE => (ErrorKind::Unavailable, false),
            // After these, cuda.h says that the context cannot be used.
            CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_CONTAINED
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            | CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUDA_ERROR_MISALIGNED_ADDRESS
            | CUDA_ERROR_INVALID_ADDRESS_SPACE
            | CUDA_ERROR_INVALID_PC
            | CUDA_ERROR_LAUNCH_FAILED
            | CUDA_ERROR_TENSOR_MEMORY_LEAK
            | CUDA_ERROR_MPS_CLIENT_TERMINATED
            | CUDA_ERROR_EXTERNAL_DEVICE => (ErrorKind::Failed, true),
            _ => (ErrorKind::Failed, false),
        };
        let mut name = ptr::null();
        // SAFETY: the driver leaves null, or points to a string that it never frees.
        let name = unsafe {
            (self.api.cuGetErrorName)(code, &raw mut name);
            if name.is_null() { c"an unnamed error" } else { CStr::from_ptr(name) }
        };
        Refusal::new(function, &name.to_string_lossy(), code, kind, sticky)
    }
}
