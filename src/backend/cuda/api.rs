//! cudarc's driver API, made safe to reach: it panics on a missing library or function.

use std::ffi::{CStr, OsStr};
use std::ptr;
use std::sync::{Once, OnceLock};

use cudarc::driver::sys::{self, CUresult};

use crate::backend::gpu::driver::{Call, Refusal};
use crate::backend::gpu::library::Loaded;
use crate::backend::gpu::process;
use crate::{ErrorKind, Result};

/// Lets this backend call the first list, and only that, so nothing is called that was not probed.
macro_rules! functions {
    ($($name:ident)*; $($indirect:ident)*) => {
        pub use sys::{$($name),*};
        const FUNCTIONS: &[&str] = &[$(stringify!($name),)* $(stringify!($indirect)),*];
    };
}

functions! {
    cuInit cuGetErrorName cuDeviceGetCount cuDeviceGetAttribute
    cuCtxGetCurrent cuCtxSetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2
    cuMemAlloc_v2 cuMemAllocManaged cuMemFree_v2
    cuMemHostAlloc cuMemHostGetDevicePointer_v2 cuMemFreeHost
    cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree
    cuMemCreate cuMemRelease cuMemMap cuMemSetAccess cuMemUnmap
    cuStreamCreate cuStreamDestroy_v2 cuStreamGetId cuStreamWaitEvent cuStreamWaitValue64_v2
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery
    cuMemsetD32Async cuMemcpyAsync cuLaunchHostFunc
    cuThreadExchangeStreamCaptureMode cuStreamIsCapturing cuStreamBeginCapture_v2
    cuStreamEndCapture cuGraphInstantiateWithFlags cuGraphDestroy cuGraphLaunch cuGraphExecDestroy
    cuUserObjectCreate cuGraphRetainUserObject cuPointerGetAttribute cuMemsetD8Async cuStreamSynchronize;
    // cudarc calls these for the contexts, streams and buffers that this backend asks for.
    cuGetErrorString cuDeviceGet cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2
    cuCtxSynchronize cuMemcpyHtoDAsync_v2
}

/// Calls the driver, and names the function if it fails. It needs an `unsafe` block.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        super::api::check(stringify!($name), super::api::$name($($argument),*))
    };
}
pub(super) use call;

/// `cuStreamGetCaptureInfo_v2`, which every driver has and cudarc lacks from CUDA 13 on.
type CaptureInfo = unsafe extern "C" fn(
    sys::CUstream,
    *mut sys::CUstreamCaptureStatus,
    *mut u64,
    *mut sys::CUgraph,
    *mut *const sys::CUgraphNode,
    *mut usize,
) -> CUresult;
pub static CAPTURE_INFO: OnceLock<CaptureInfo> = OnceLock::new();

/// Loads and starts the driver, once. Returns how many devices it has.
pub fn load() -> Result<i32> {
    static DEVICES: OnceLock<Result<i32>> = OnceLock::new();
    static GUARD: Once = Once::new();
    process::check()?;
    let start = || {
        // In cudarc's order, so that both find the same file.
        let names: &[&str] =
            if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
        let library = Loaded::first("CUDA", &names.iter().map(OsStr::new).collect::<Vec<_>>())?;
        for name in FUNCTIONS {
            // SAFETY: the pointer is not used.
            unsafe { library.function::<*const ()>(name)? };
        }
        // SAFETY: that is its type.
        let _ = CAPTURE_INFO.set(unsafe { library.function("cuStreamGetCaptureInfo_v2")? });
        let mut count = 0;
        // SAFETY: the functions exist, and `count` has room for the result.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&raw mut count))) }
            .map_err(|refusal| library.unusable(refusal))?;
        process::guard(&GUARD);
        Ok(count)
    };
    DEVICES.get_or_init(start).clone()
}

pub fn check(function: &str, code: CUresult) -> Call {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(refusal(function, code)) }
}

pub fn refusal(function: &str, code: CUresult) -> Refusal {
    use CUresult::*;
    const fn number(code: CUresult) -> i32 {
        code as i32
    }
    /// Those after which cuda.h says that the context cannot be used. The last three are
    /// `CONTAINED`, `TENSOR_MEMORY_LEAK` and `MPS_CLIENT_TERMINATED`, which not every cudarc has.
    const STICKY: [i32; 14] = [
        number(CUDA_ERROR_ECC_UNCORRECTABLE),
        number(CUDA_ERROR_ILLEGAL_ADDRESS),
        number(CUDA_ERROR_LAUNCH_TIMEOUT),
        number(CUDA_ERROR_ASSERT),
        number(CUDA_ERROR_HARDWARE_STACK_ERROR),
        number(CUDA_ERROR_ILLEGAL_INSTRUCTION),
        number(CUDA_ERROR_MISALIGNED_ADDRESS),
        number(CUDA_ERROR_INVALID_ADDRESS_SPACE),
        number(CUDA_ERROR_INVALID_PC),
        number(CUDA_ERROR_LAUNCH_FAILED),
        number(CUDA_ERROR_EXTERNAL_DEVICE),
        226,
        721,
        810,
    ];
    let kind = match code {
        CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        CUDA_ERROR_NOT_SUPPORTED => ErrorKind::Unsupported,
        CUDA_ERROR_NOT_INITIALIZED | CUDA_ERROR_DEINITIALIZED => ErrorKind::Unavailable,
        CUDA_ERROR_DEVICE_UNAVAILABLE => ErrorKind::Unavailable,
        _ => ErrorKind::Failed,
    };
    let mut name = ptr::null();
    // SAFETY: the driver leaves null, or points to a string that it never frees.
    let name = unsafe {
        let _ = cuGetErrorName(code, &raw mut name);
        if name.is_null() { c"an unnamed error" } else { CStr::from_ptr(name) }
    };
    let (name, code) = (name.to_string_lossy(), number(code));
    Refusal::new(function, &name, code, kind, STICKY.contains(&code))
}
