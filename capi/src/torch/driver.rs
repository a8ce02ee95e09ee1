//! The few driver calls that the plug-in needs and the library has no use for.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

use fencepool::{Error, ErrorKind, Result};
use libloading::Library;

type Handle = *mut c_void;

const CU_DEVICE_ATTRIBUTE_INTEGRATED: c_int = 18;
const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;

static DRIVER: LazyLock<Result<Library>> = LazyLock::new(|| {
    // SAFETY: the library has loaded the driver already, so nothing is initialised here.
    unsafe { Library::new("libcuda.so.1") }.map_err(|it| Error::new(ErrorKind::Unavailable, it))
});

/// Calls a function of `cuda.h`, whose parameters have the types given. It needs an `unsafe` block.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        static FUNCTION: LazyLock<Result<Function>> = LazyLock::new(|| {
            // SAFETY: that is its type, and the driver is never unloaded.
            let found = unsafe { DRIVER.as_ref().map_err(Error::clone)?.get(stringify!($name)) };
            found.map(|it| *it).map_err(|error| Error::new(ErrorKind::Unavailable, error))
        });
        FUNCTION.clone().and_then(|function| check(stringify!($name), function($($argument),*)))
    }};
}

fn check(function: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::new(ErrorKind::Failed, format_args!("{function} gave CUDA error {code}"))),
    }
}

/// A device's primary context, which is never released.
pub struct Context {
    address: usize,
    device: c_int,
}

impl Context {
    pub fn retain(ordinal: c_int) -> Result<Self> {
        let (mut context, mut device) = (ptr::null_mut(), 0);
        // SAFETY: the results go to locals.
        unsafe {
            call!(cuDeviceGet(&raw mut device => *mut c_int, ordinal => c_int))?;
            call!(cuDevicePrimaryCtxRetain(&raw mut context => *mut Handle, device => c_int))?;
        }
        Ok(Self { address: context.expose_provenance(), device })
    }

    /// The bytes that could still be taken from the device.
    pub fn spare_bytes(&self) -> Result<u64> {
        let (mut free, mut total, mut integrated) = (0, 0, 0);
        // SAFETY: the results go to locals.
        self.within(|| unsafe {
            call!(cuDeviceGetAttribute(
                &raw mut integrated => *mut c_int,
                CU_DEVICE_ATTRIBUTE_INTEGRATED => c_int,
                self.device => c_int
            ))?;
            call!(cuMemGetInfo_v2(&raw mut free => *mut usize, &raw mut total => *mut usize))
        })?;
        // A device that shares the host's memory does not count the page cache as free.
        Ok(if integrated == 0 { free } else { total } as u64)
    }

    /// Waits for all the device's work, also on streams that nobody has told us of.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        self.within(|| unsafe { call!(cuCtxSynchronize()) })
    }

    /// # Safety
    ///
    /// The stream is alive. The default stream is this context's.
    pub unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the stream is alive, `within` makes the default stream this context's, and the
        // result goes to a local.
        self.within(|| unsafe {
            call!(cuStreamIsCapturing(stream => Handle, &raw mut status => *mut c_int))
        })?;
        Ok(status != 0)
    }

    /// Whether all the stream's work has completed. Asking would break a capture, so that is a no.
    ///
    /// # Safety
    ///
    /// As for [`is_capturing`](Self::is_capturing).
    pub unsafe fn is_idle(&self, stream: Handle) -> Result<bool> {
        // SAFETY: both calls need only that the stream is alive, as this function requires.
        unsafe {
            let query = || call!(cuStreamQuery(stream => Handle));
            Ok(!self.is_capturing(stream)? && self.within(query).is_ok())
        }
    }

    /// The device of a stream that may be another's.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub unsafe fn device_of(&self, stream: Handle) -> Result<c_int> {
        let (mut context, mut device) = (ptr::null_mut(), 0);
        // SAFETY: a live stream has a live context, and the results go to locals.
        unsafe {
            self.within(
                || call!(cuStreamGetCtx(stream => Handle, &raw mut context => *mut Handle)),
            )?;
            within(context, || call!(cuCtxGetDevice(&raw mut device => *mut c_int)))?;
        }
        Ok(device)
    }

    fn within(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: it is never released.
        unsafe { within(ptr::with_exposed_provenance_mut(self.address), calls) }
    }
}

/// Makes driver calls with `context` current, in the mode that breaks no other thread's capture.
/// It leaves the thread as it was.
///
/// # Safety
///
/// The context is alive.
unsafe fn within(context: Handle, calls: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: a live context may be pushed. The pop undoes the push, and the second exchange
    // the first. The results go to locals.
    unsafe {
        let mut exchange =
            || call!(cuThreadExchangeStreamCaptureMode(&raw mut mode => *mut c_uint));
        call!(cuCtxPushCurrent_v2(context => Handle))?;
        let result = exchange().and_then(|()| calls().and(exchange()));
        result.and(call!(cuCtxPopCurrent_v2(&mut ptr::null_mut() => *mut Handle)))
    }
}
