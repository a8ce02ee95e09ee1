//! One CUDA context, as a [`Driver`].
// Every `unsafe` block here is one call of the driver, whose arguments are the caller's (see
// `Driver`) or point to locals of the type that the driver writes.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::mem::{self, ManuallyDrop};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUstreamCaptureMode::*;
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream};

use super::api::{self, call};
use crate::backend::gpu::driver::{
    Abilities, Call, Capture, Driver, Handle, HostFunction, Kind, Word, address, handle, out,
    pointer, run_host_function,
};
use crate::backend::gpu::process::Visit;

#[derive(Debug)]
pub struct CudaDriver {
    pub context: ManuallyDrop<Arc<CudaContext>>,
    /// cudarc waits for the whole device whenever its count of streams leaves 0. This one keeps
    /// that from happening again after the first, when it could wait for a held stream.
    anchor: OnceLock<Arc<CudaStream>>,
    abilities: Abilities,
}

/// Runs cudarc's code, which makes a context current and leaves it so, and puts the old one back.
pub fn keeping_context<T>(calls: impl FnOnce() -> T) -> Call<T> {
    let _visit = Visit::begin()?;
    let current = || out(null_mut(), |context| unsafe { call!(cuCtxGetCurrent(context)) });
    let before = current()?;
    let result = calls();
    if current().is_ok_and(|after| after != before) {
        unsafe { call!(cuCtxSetCurrent(before))? };
    }
    Ok(result)
}

fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    // The fields' names depend on the CUDA version that the user chose, and the layout does not.
    let fields = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, device];
    unsafe { mem::transmute::<[i32; 2], sys::CUmemLocation>(fields) }
}

fn page_properties(device: sys::CUdevice) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        // Not shareable, and no flags.
        ..unsafe { mem::zeroed() }
    }
}

impl CudaDriver {
    pub fn new(context: Arc<CudaContext>) -> Arc<Self> {
        let device = context.cu_device();
        // A driver that does not know an attribute does not have it.
        let has = |which| {
            out(0, |value| unsafe { call!(cuDeviceGetAttribute(value, which, device)) })
                .is_ok_and(|value| value != 0)
        };
        let granularity = || {
            let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            let page = page_properties(device);
            out(0, |size| unsafe { call!(cuMemGetAllocationGranularity(size, &page, least)) })
        };
        let abilities = Abilities {
            vendor: "CUDA",
            ordinal: device,
            page_size: has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
                .then(granularity)
                .and_then(|size| Some(size.ok()? as u64))
                .filter(|size| size.is_power_of_two() && *size >= 256),
            managed: has(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)
                && has(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS),
            wait_value: has(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS),
            records_over_pending: true,
            events_need_stream: false,
        };
        Arc::new(Self { context: ManuallyDrop::new(context), anchor: OnceLock::new(), abilities })
    }

    /// A stream that cudarc knows of, so that its own buffers are ordered on it too.
    pub fn new_stream(&self) -> Call<Arc<CudaStream>> {
        let new = || self.context.new_stream().map_err(|e| api::refusal("cuStreamCreate", e.0));
        if self.anchor.get().is_none() {
            let _ = self.anchor.set(new()?);
        }
        new()
    }

    /// Whether kernels of the current context can use this address as it is.
    pub fn reaches(&self, address: u64) -> bool {
        let which = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
        let seen =
            out(0u64, |at| unsafe { call!(cuPointerGetAttribute(at.cast(), which, address)) });
        seen.is_ok_and(|seen| seen == address)
    }

    pub unsafe fn zero(&self, stream: Handle, at: u64, size: usize) -> Call {
        unsafe { call!(cuMemsetD8Async(at, 0, size, stream.0.cast())) }
    }

    pub unsafe fn synchronize(&self, stream: Handle) -> Call {
        unsafe { call!(cuStreamSynchronize(stream.0.cast())) }
    }

    pub unsafe fn stream_id(&self, stream: Handle) -> Call<u64> {
        out(0, |id| unsafe { call!(cuStreamGetId(stream.0.cast(), id)) })
    }
}

impl Drop for CudaDriver {
    fn drop(&mut self) {
        // Their destructors call the driver, so they are leaked if it is lost.
        let context = unsafe { ManuallyDrop::take(&mut self.context) };
        let owned = ManuallyDrop::new((self.anchor.take(), context));
        let _ = keeping_context(|| {
            // cudarc skips this step if it has an error stored.
            let _ = unsafe { call!(cuCtxSetCurrent(owned.1.cu_ctx())) };
            drop(ManuallyDrop::into_inner(owned));
        });
    }
}

impl Driver for CudaDriver {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn enter(&self) -> Call<i32> {
        unsafe { call!(cuCtxPushCurrent_v2(self.context.cu_ctx())).map(|()| 0) }
    }

    fn leave(&self, _: i32) {
        let _ = out(null_mut(), |context| unsafe { call!(cuCtxPopCurrent_v2(context)) });
    }

    fn relax(&self) -> Call<u32> {
        let exchange = |mode| unsafe { call!(cuThreadExchangeStreamCaptureMode(mode)) };
        out(CU_STREAM_CAPTURE_MODE_RELAXED, exchange).map(|previous| previous as u32)
    }

    fn restrict(&self, previous: u32) {
        let modes = [CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL];
        if let Some(mode) = modes.into_iter().find(|&mode| mode as u32 == previous) {
            let _ = out(mode, |mode| unsafe { call!(cuThreadExchangeStreamCaptureMode(mode)) });
        }
    }

    fn allocate(&self, kind: Kind, size: usize) -> Call<u64> {
        let pinned = |flags| {
            let flags = flags | sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
            address(|at| unsafe { call!(cuMemHostAlloc(at, size, flags)) })
        };
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        match kind {
            Kind::Device => out(0, |at| unsafe { call!(cuMemAlloc_v2(at, size)) }),
            Kind::Managed => out(0, |at| unsafe { call!(cuMemAllocManaged(at, size, global)) }),
            Kind::Pinned => pinned(0),
            Kind::WriteCombined => pinned(sys::CU_MEMHOSTALLOC_WRITECOMBINED),
        }
    }

    unsafe fn pinned_address(&self, host: u64) -> Call<u64> {
        out(0, |at| unsafe { call!(cuMemHostGetDevicePointer_v2(at, pointer(host), 0)) })
    }

    unsafe fn free(&self, kind: Kind, at: u64) -> Call {
        match kind {
            Kind::Device | Kind::Managed => unsafe { call!(cuMemFree_v2(at)) },
            Kind::Pinned | Kind::WriteCombined => unsafe { call!(cuMemFreeHost(pointer(at))) },
        }
    }

    fn words(&self) -> Call<Vec<Word>> {
        const SIZE: u64 = 4096;
        let host = self.allocate(Kind::Pinned, SIZE as usize)?;
        let device = unsafe { self.pinned_address(host)? };
        let word = |at| Some(Word { host: NonNull::new(pointer(host + at))?, device: device + at });
        Ok((0..SIZE).step_by(8).filter_map(word).collect())
    }

    fn reserve(&self, size: usize, alignment: usize) -> Call<u64> {
        out(0, |at| unsafe { call!(cuMemAddressReserve(at, size, alignment, 0, 0)) })
    }

    unsafe fn unreserve(&self, at: u64, size: usize) -> Call {
        unsafe { call!(cuMemAddressFree(at, size)) }
    }

    fn create_page(&self, size: usize) -> Call<u64> {
        let properties = page_properties(self.context.cu_device());
        out(0, |page| unsafe { call!(cuMemCreate(page, size, &properties, 0)) })
    }

    unsafe fn release_page(&self, page: u64) -> Call {
        unsafe { call!(cuMemRelease(page)) }
    }

    unsafe fn map(&self, at: u64, size: usize, page: u64) -> Call {
        unsafe { call!(cuMemMap(at, size, 0, page, 0)) }
    }

    unsafe fn set_access(&self, at: u64, size: usize) -> Call {
        let access = sys::CUmemAccessDesc {
            location: location(self.context.cu_device()),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        unsafe { call!(cuMemSetAccess(at, size, &access, 1)) }
    }

    unsafe fn unmap(&self, at: u64, size: usize) -> Call {
        unsafe { call!(cuMemUnmap(at, size)) }
    }

    fn create_stream(&self) -> Call<Handle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        handle(|stream| unsafe { call!(cuStreamCreate(stream, flags)) })
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Call {
        unsafe { call!(cuStreamDestroy_v2(stream.0.cast())) }
    }

    fn create_event(&self) -> Call<Handle> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        handle(|event| unsafe { call!(cuEventCreate(event, flags)) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> Call {
        unsafe { call!(cuEventDestroy_v2(event.0.cast())) }
    }

    unsafe fn record(&self, event: Handle, stream: Handle) -> Call {
        unsafe { call!(cuEventRecord(event.0.cast(), stream.0.cast())) }
    }

    unsafe fn query(&self, event: Handle) -> Call<bool> {
        match unsafe { api::cuEventQuery(event.0.cast()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => api::check("cuEventQuery", code).map(|()| true),
        }
    }

    unsafe fn wait(&self, stream: Handle, event: Handle) -> Call {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT as u32;
        unsafe { call!(cuStreamWaitEvent(stream.0.cast(), event.0.cast(), flags)) }
    }

    unsafe fn wait_value(&self, stream: Handle, word: u64, value: u64) -> Call {
        let flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        unsafe { call!(cuStreamWaitValue64_v2(stream.0.cast(), word, value, flags)) }
    }

    unsafe fn fill(&self, stream: Handle, at: u64, value: u32, count: usize) -> Call {
        unsafe { call!(cuMemsetD32Async(at, value, count, stream.0.cast())) }
    }

    unsafe fn copy(&self, stream: Handle, to: u64, from: u64, size: usize) -> Call {
        unsafe { call!(cuMemcpyAsync(to, from, size, stream.0.cast())) }
    }

    unsafe fn call_host(&self, stream: Handle, function: *mut HostFunction) -> Call {
        unsafe {
            call!(cuLaunchHostFunc(stream.0.cast(), Some(run_host_function), function.cast()))
        }
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Call<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        match unsafe { api::cuStreamIsCapturing(stream.0.cast(), &raw mut status) } {
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            code => api::check("cuStreamIsCapturing", code).map(|()| status != none),
        }
    }

    unsafe fn capture(&self, stream: Handle) -> Call<Option<Capture>> {
        let Some(info) = api::CAPTURE_INFO.get() else { return Ok(None) };
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut id, mut graph) = (0, null_mut());
        let code = unsafe {
            info(
                stream.0.cast(),
                &raw mut status,
                &raw mut id,
                &raw mut graph,
                null_mut(),
                null_mut(),
            )
        };
        api::check("cuStreamGetCaptureInfo", code)?;
        let is_active = status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok(is_active.then_some(Capture { id, graph: Handle(graph.cast()) }))
    }

    unsafe fn after_graph(&self, graph: Handle, function: *mut HostFunction) -> Call {
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let object = handle(|object| unsafe {
            call!(cuUserObjectCreate(object, function.cast(), Some(run_host_function), 1, flags))
        })?;
        let flags = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        unsafe { call!(cuGraphRetainUserObject(graph.0.cast(), object.0.cast(), 1, flags)) }
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Call {
        let mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        unsafe { call!(cuStreamBeginCapture_v2(stream.0.cast(), mode)) }
    }

    unsafe fn end_capture(&self, stream: Handle) -> Call<Handle> {
        handle(|graph| unsafe { call!(cuStreamEndCapture(stream.0.cast(), graph)) })
    }

    unsafe fn instantiate(&self, graph: Handle) -> Call<Handle> {
        handle(|made| unsafe { call!(cuGraphInstantiateWithFlags(made, graph.0.cast(), 0)) })
    }

    unsafe fn destroy_graph(&self, graph: Handle) -> Call {
        unsafe { call!(cuGraphDestroy(graph.0.cast())) }
    }

    unsafe fn launch(&self, executable: Handle, stream: Handle) -> Call {
        unsafe { call!(cuGraphLaunch(executable.0.cast(), stream.0.cast())) }
    }

    unsafe fn destroy_executable(&self, executable: Handle) -> Call {
        unsafe { call!(cuGraphExecDestroy(executable.0.cast())) }
    }
}
