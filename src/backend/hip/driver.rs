//! One HIP device, as a [`Driver`].
// Every `unsafe` block here is one call of the runtime, whose arguments are the caller's (see
// `Driver`) or point to locals of the type that the runtime writes.
#![allow(clippy::undocumented_unsafe_blocks, non_upper_case_globals)]

use std::any::Any;
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use super::api::*;
use super::runtime::{Runtime, call};
use crate::backend::gpu::driver::{
    Abilities, Call, Capture, Driver, Handle, HostFunction, Kind, Word, address, handle, out,
    pointer, run_host_function,
};
use crate::{Error, ErrorKind};

/// HIP can map as little as 4 KiB, but each mapping costs three calls and a place in the TLB.
const SMALLEST_PAGE: u64 = 2 << 20;

#[derive(Debug)]
pub struct HipDriver {
    pub hip: &'static Runtime,
    pub device: i32,
}

fn location(id: i32) -> hipMemLocation {
    hipMemLocation { r#type: hipMemLocationTypeDevice, id }
}

impl HipDriver {
    fn paging(&self) -> Call<&Paging> {
        self.hip.paging.as_ref().map_err(|error| error.clone().into())
    }

    fn page_properties(&self) -> hipMemAllocationProp {
        hipMemAllocationProp {
            r#type: hipMemAllocationTypePinned,
            requestedHandleType: 0,
            location: location(self.device),
            win32HandleMetaData: null_mut(),
            allocFlags: 0,
        }
    }

    fn granularity(&self) -> Call<usize> {
        let (page, best) = (self.page_properties(), hipMemAllocationGranularityRecommended);
        out(0, |size| unsafe {
            call!(self.hip, self.paging()?, hipMemGetAllocationGranularity(size, &page, best))
        })
    }

    fn has(&self, which: hipDeviceAttribute_t) -> bool {
        out(0, |has| unsafe { call!(self.hip, hipDeviceGetAttribute(has, which, self.device)) })
            .is_ok_and(|has| has != 0)
    }
}

impl Driver for HipDriver {
    fn abilities(&self) -> Abilities {
        Abilities {
            vendor: "HIP",
            ordinal: self.device,
            page_size: (self.granularity().ok())
                .filter(|size| size.is_power_of_two())
                .map(|size| SMALLEST_PAGE.max(size as u64)),
            managed: self.has(hipDeviceAttributeManagedMemory),
            wait_value: self.has(hipDeviceAttributeCanUseStreamWaitValue),
            // The header has no attribute for it.
            rdma: (false, false),
            unmapping_waits: true,
            records_over_pending: false,
            events_need_stream: true,
        }
    }

    fn has_unread_error(&self) -> bool {
        unsafe { (self.hip.core.hipPeekAtLastError)() != hipSuccess }
    }

    fn enter(&self) -> Call<i32> {
        let previous = out(0, |device| unsafe { call!(self.hip, hipGetDevice(device)) })?;
        if previous != self.device {
            unsafe { call!(self.hip, hipSetDevice(self.device))? };
        }
        Ok(previous)
    }

    fn leave(&self, previous: i32) {
        if previous != self.device {
            let _ = unsafe { call!(self.hip, hipSetDevice(previous)) };
        }
    }

    fn relax(&self) -> Call<u32> {
        let exchange = |mode| unsafe { call!(self.hip, hipThreadExchangeStreamCaptureMode(mode)) };
        out(hipStreamCaptureModeRelaxed, exchange)
    }

    fn restrict(&self, mut previous: u32) {
        let _ = unsafe { call!(self.hip, hipThreadExchangeStreamCaptureMode(&raw mut previous)) };
    }

    fn total_memory(&self) -> Call<u64> {
        out(0, |size| unsafe { call!(self.hip, hipDeviceTotalMem(size, self.device)) })
            .map(|size| size as u64)
    }

    fn reach_peer(&self, owner: &dyn Driver) -> Call {
        let (hip, owner) = (self.hip, (owner as &dyn Any).downcast_ref::<Self>());
        let no_way =
            Error::fixed(ErrorKind::Unsupported, "the peer has no way to this device's memory");
        let owner = owner.ok_or(no_way.clone())?.device;
        if out(0, |can| unsafe { call!(hip, hipDeviceCanAccessPeer(can, self.device, owner)) })?
            == 0
        {
            return Err(no_way.into());
        }
        match unsafe { (hip.core.hipDeviceEnablePeerAccess)(owner, 0) } {
            hipErrorPeerAccessAlreadyEnabled => hip.clear_error(),
            code => hip.check("hipDeviceEnablePeerAccess", code)?,
        }
        Ok(())
    }

    fn allocate(&self, kind: Kind, size: usize) -> Call<u64> {
        let pinned = hipHostMallocPortable | hipHostMallocMapped;
        address(|at| unsafe {
            match kind {
                Kind::Device => call!(self.hip, hipMalloc(at, size)),
                Kind::Managed => call!(self.hip, hipMallocManaged(at, size, hipMemAttachGlobal)),
                Kind::Pinned => call!(self.hip, hipHostMalloc(at, size, pinned)),
                Kind::WriteCombined => {
                    call!(self.hip, hipHostMalloc(at, size, pinned | hipHostMallocWriteCombined))
                }
            }
        })
    }

    unsafe fn pinned_address(&self, host: u64) -> Call<u64> {
        address(|at| unsafe { call!(self.hip, hipHostGetDevicePointer(at, pointer(host), 0)) })
    }

    unsafe fn free(&self, kind: Kind, at: u64) -> Call {
        let at = pointer(at);
        match kind {
            Kind::Device | Kind::Managed => unsafe { call!(self.hip, hipFree(at)) },
            Kind::Pinned | Kind::WriteCombined => unsafe { call!(self.hip, hipHostFree(at)) },
        }
    }

    fn words(&self) -> Call<Vec<Word>> {
        // A stream can only wait for signal memory, which comes one word at a time.
        let flags = hipMallocSignalMemory;
        let at = address(|at| unsafe { call!(self.hip, hipExtMallocWithFlags(at, 8, flags)) })?;
        let none = Error::fixed(ErrorKind::Unsupported, "this device has no signal memory");
        Ok(vec![Word { host: NonNull::new(pointer(at)).ok_or(none)?, device: at }])
    }

    fn reserve(&self, size: usize, alignment: usize) -> Call<u64> {
        let paging = self.paging()?;
        address(|at| unsafe {
            call!(self.hip, paging, hipMemAddressReserve(at, size, alignment, null_mut(), 0))
        })
    }

    unsafe fn unreserve(&self, at: u64, size: usize) -> Call {
        unsafe { call!(self.hip, self.paging()?, hipMemAddressFree(pointer(at), size)) }
    }

    fn create_page(&self, size: usize) -> Call<u64> {
        let (paging, properties) = (self.paging()?, self.page_properties());
        address(|page| unsafe { call!(self.hip, paging, hipMemCreate(page, size, &properties, 0)) })
    }

    unsafe fn release_page(&self, page: u64) -> Call {
        unsafe { call!(self.hip, self.paging()?, hipMemRelease(pointer(page))) }
    }

    unsafe fn map(&self, at: u64, size: usize, page: u64) -> Call {
        let (at, page) = (pointer(at), pointer(page));
        unsafe { call!(self.hip, self.paging()?, hipMemMap(at, size, 0, page, 0)) }
    }

    unsafe fn set_access(&self, at: u64, size: usize, devices: &[i32]) -> Call {
        let flags = hipMemAccessFlagsProtReadWrite;
        let all: Vec<_> =
            devices.iter().map(|&id| hipMemAccessDesc { location: location(id), flags }).collect();
        let (at, first) = (pointer(at), all.as_ptr());
        unsafe { call!(self.hip, self.paging()?, hipMemSetAccess(at, size, first, all.len())) }
    }

    unsafe fn unmap(&self, at: u64, size: usize) -> Call {
        unsafe { call!(self.hip, self.paging()?, hipMemUnmap(pointer(at), size)) }
    }

    fn create_stream(&self) -> Call<Handle> {
        let flags = hipStreamNonBlocking;
        handle(|stream| unsafe { call!(self.hip, hipStreamCreateWithFlags(stream, flags)) })
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Call {
        unsafe { call!(self.hip, hipStreamDestroy(stream.0)) }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Call {
        unsafe { call!(self.hip, hipStreamSynchronize(stream.0)) }
    }

    fn create_event(&self) -> Call<Handle> {
        let flags = hipEventDisableTiming;
        handle(|event| unsafe { call!(self.hip, hipEventCreateWithFlags(event, flags)) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> Call {
        unsafe { call!(self.hip, hipEventDestroy(event.0)) }
    }

    unsafe fn record(&self, event: Handle, stream: Handle) -> Call {
        unsafe { call!(self.hip, hipEventRecord(event.0, stream.0)) }
    }

    unsafe fn query(&self, event: Handle) -> Call<bool> {
        match unsafe { (self.hip.core.hipEventQuery)(event.0) } {
            hipErrorNotReady => {
                self.hip.clear_error();
                Ok(false)
            }
            code => self.hip.check("hipEventQuery", code).map(|()| true),
        }
    }

    unsafe fn wait(&self, stream: Handle, event: Handle) -> Call {
        unsafe { call!(self.hip, hipStreamWaitEvent(stream.0, event.0, 0)) }
    }

    unsafe fn wait_value(&self, stream: Handle, word: u64, value: u64) -> Call {
        let (word, flags) = (pointer(word), hipStreamWaitValueGte);
        unsafe { call!(self.hip, hipStreamWaitValue64(stream.0, word, value, flags, u64::MAX)) }
    }

    unsafe fn fill(&self, stream: Handle, at: u64, value: u32, count: usize) -> Call {
        unsafe { call!(self.hip, hipMemsetD32Async(pointer(at), value as i32, count, stream.0)) }
    }

    unsafe fn copy(&self, stream: Handle, to: u64, from: u64, size: usize) -> Call {
        let (to, from) = (pointer(to), pointer(from));
        unsafe { call!(self.hip, hipMemcpyAsync(to, from, size, hipMemcpyDefault, stream.0)) }
    }

    // Not `hipLaunchHostFunc`, which is marked beta, and which 5.2 declares but does not have.
    unsafe fn call_host(&self, stream: Handle, function: *mut HostFunction) -> Call {
        unsafe extern "C" fn run(_: hipStream_t, status: hipError_t, function: *mut c_void) {
            if status == hipSuccess {
                unsafe { run_host_function(function) }
            }
        }
        unsafe { call!(self.hip, hipStreamAddCallback(stream.0, run, function.cast(), 0)) }
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Call<bool> {
        let mut status = hipStreamCaptureStatusNone;
        match unsafe { (self.hip.core.hipStreamIsCapturing)(stream.0, &raw mut status) } {
            hipErrorStreamCaptureImplicit => self.hip.clear_error(),
            code => {
                self.hip.check("hipStreamIsCapturing", code)?;
                return Ok(status != hipStreamCaptureStatusNone);
            }
        }
        Ok(true)
    }

    unsafe fn capture(&self, stream: Handle) -> Call<Option<Capture>> {
        let (mut status, mut id) = (hipStreamCaptureStatusNone, 0);
        unsafe {
            call!(self.hip, hipStreamGetCaptureInfo(stream.0, &raw mut status, &raw mut id))?
        };
        let graph = Handle(null_mut());
        Ok((status == hipStreamCaptureStatusActive).then_some(Capture { id, graph }))
    }

    // HIP's header does not say that an executable graph keeps its graph's user objects.
    unsafe fn after_graph(&self, _: Handle, _: *mut HostFunction) -> Call {
        Ok(())
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Call {
        unsafe { call!(self.hip, hipStreamBeginCapture(stream.0, hipStreamCaptureModeThreadLocal)) }
    }

    unsafe fn end_capture(&self, stream: Handle) -> Call<Handle> {
        handle(|graph| unsafe { call!(self.hip, hipStreamEndCapture(stream.0, graph)) })
    }

    unsafe fn instantiate(&self, graph: Handle) -> Call<Handle> {
        handle(|made| unsafe { call!(self.hip, hipGraphInstantiateWithFlags(made, graph.0, 0)) })
    }

    unsafe fn destroy_graph(&self, graph: Handle) -> Call {
        unsafe { call!(self.hip, hipGraphDestroy(graph.0)) }
    }

    unsafe fn launch(&self, executable: Handle, stream: Handle) -> Call {
        unsafe { call!(self.hip, hipGraphLaunch(executable.0, stream.0)) }
    }

    unsafe fn destroy_executable(&self, executable: Handle) -> Call {
        unsafe { call!(self.hip, hipGraphExecDestroy(executable.0)) }
    }
}
