//! One CUDA context, as a [`Driver`].
// Every `unsafe` block here is one call of the driver, whose arguments are the caller's (see
// `Driver`) or point to locals of the type that the driver writes.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::any::Any;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};

use super::api::*;
use super::interop::Shared;
use super::runtime::{Runtime, call};
use crate::backend::gpu::driver::{
    Abilities, Call, Capture, Driver, Handle, HostFunction, Kind, Word, address, handle, out,
    pointer, run_host_function,
};
use crate::backend::gpu::process::Visit;
use crate::{Error, ErrorKind};

#[derive(Debug)]
pub struct CudaDriver {
    pub cuda: &'static Runtime,
    pub ordinal: usize,
    pub context: Handle,
    /// Set from the start, unless this has retained the primary context itself.
    pub shared: OnceLock<Shared>,
    is_retained: bool,
    abilities: Abilities,
}

fn location(id: CUdevice) -> CUmemLocation {
    CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id }
}

fn page_properties(device: CUdevice, rdma: bool) -> CUmemAllocationProp {
    let mut flags = [0; 8];
    flags[RDMA_FLAG] = rdma.into();
    CUmemAllocationProp {
        r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: 0,
        location: location(device),
        win32HandleMetaData: null_mut(),
        allocFlags: flags,
    }
}

fn abilities(cuda: &Runtime, device: CUdevice) -> Abilities {
    // A driver that does not know an attribute does not have it.
    let has = |which| {
        out(0, |value| unsafe { call!(cuda, cuDeviceGetAttribute(value, which, device)) })
            .is_ok_and(|value| value != 0)
    };
    let rdma_in_pages = has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    let granularity = || {
        let (page, least) =
            (page_properties(device, rdma_in_pages), CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        out(0, |size| unsafe { call!(cuda, cuMemGetAllocationGranularity(size, &page, least)) })
    };
    Abilities {
        vendor: "CUDA",
        ordinal: device,
        page_size: has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
            .then(granularity)
            .and_then(|size| Some(size.ok()? as u64))
            .filter(|size| size.is_power_of_two() && *size >= 256),
        managed: has(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)
            && has(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS),
        wait_value: has(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS),
        rdma: (has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED), rdma_in_pages),
        unmapping_waits: false,
        records_over_pending: true,
        events_need_stream: false,
    }
}

impl CudaDriver {
    /// Retains a device's primary context.
    pub fn primary(cuda: &'static Runtime, ordinal: i32) -> Call<Arc<Self>> {
        let _visit = Visit::begin()?;
        let device = out(0, |device| unsafe { call!(cuda, cuDeviceGet(device, ordinal)) })?;
        let context = handle(|it| unsafe { call!(cuda, cuDevicePrimaryCtxRetain(it, device)) })?;
        let (ordinal, abilities) = (ordinal as usize, abilities(cuda, device));
        let shared = OnceLock::new();
        Ok(Arc::new(Self { cuda, ordinal, context, shared, is_retained: true, abilities }))
    }

    pub fn sharing(cuda: &'static Runtime, shared: Shared) -> Arc<Self> {
        let (ordinal, context) = (shared.context.ordinal(), Handle(shared.context.cu_ctx().cast()));
        let abilities = abilities(cuda, shared.context.cu_device());
        let shared = shared.into();
        Arc::new(Self { cuda, ordinal, context, shared, is_retained: false, abilities })
    }

    pub unsafe fn stream_id(&self, stream: Handle) -> Call<u64> {
        out(0, |id| unsafe { call!(self.cuda, cuStreamGetId(stream.0, id)) })
    }
}

impl Drop for CudaDriver {
    fn drop(&mut self) {
        self.shared.take();
        if let (true, Ok(_visit)) = (self.is_retained, Visit::begin()) {
            let _ =
                unsafe { call!(self.cuda, cuDevicePrimaryCtxRelease_v2(self.abilities.ordinal)) };
        }
    }
}

impl Driver for CudaDriver {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn has_unread_error(&self) -> bool {
        false
    }

    fn enter(&self) -> Call<i32> {
        unsafe { call!(self.cuda, cuCtxPushCurrent_v2(self.context.0)).map(|()| 0) }
    }

    fn leave(&self, _: i32) {
        let _ = out(null_mut(), |context| unsafe { call!(self.cuda, cuCtxPopCurrent_v2(context)) });
    }

    fn relax(&self) -> Call<u32> {
        let exchange = |mode| unsafe { call!(self.cuda, cuThreadExchangeStreamCaptureMode(mode)) };
        out(CU_STREAM_CAPTURE_MODE_RELAXED, exchange)
    }

    fn restrict(&self, mut previous: u32) {
        if previous != CU_STREAM_CAPTURE_MODE_RELAXED {
            let _ =
                unsafe { call!(self.cuda, cuThreadExchangeStreamCaptureMode(&raw mut previous)) };
        }
    }

    fn total_memory(&self) -> Call<u64> {
        out(0, |size| unsafe {
            call!(self.cuda, cuDeviceTotalMem_v2(size, self.abilities.ordinal))
        })
        .map(|size| size as u64)
    }

    fn reach_peer(&self, owner: &dyn Driver) -> Call {
        let stranger = Error::fixed(ErrorKind::Unsupported, "the peer is not a CUDA device");
        let owner = (owner as &dyn Any).downcast_ref::<Self>().ok_or(stranger)?;
        match unsafe { (self.cuda.extras()?.cuCtxEnablePeerAccess)(owner.context.0, 0) } {
            CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            code => self.cuda.check("cuCtxEnablePeerAccess", code),
        }
    }

    fn allocate(&self, kind: Kind, size: usize) -> Call<u64> {
        let pinned = |flags| {
            let flags = flags | CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
            address(|at| unsafe { call!(self.cuda, cuMemHostAlloc(at, size, flags)) })
        };
        let global = CU_MEM_ATTACH_GLOBAL;
        match kind {
            Kind::Device => out(0, |at| unsafe { call!(self.cuda, cuMemAlloc_v2(at, size)) }),
            Kind::Managed => {
                out(0, |at| unsafe { call!(self.cuda, cuMemAllocManaged(at, size, global)) })
            }
            Kind::Pinned => pinned(0),
            Kind::WriteCombined => pinned(CU_MEMHOSTALLOC_WRITECOMBINED),
        }
    }

    unsafe fn pinned_address(&self, host: u64) -> Call<u64> {
        out(0, |at| unsafe { call!(self.cuda, cuMemHostGetDevicePointer_v2(at, pointer(host), 0)) })
    }

    unsafe fn free(&self, kind: Kind, at: u64) -> Call {
        match kind {
            Kind::Device | Kind::Managed => unsafe { call!(self.cuda, cuMemFree_v2(at)) },
            Kind::Pinned | Kind::WriteCombined => unsafe {
                call!(self.cuda, cuMemFreeHost(pointer(at)))
            },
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
        out(0, |at| unsafe { call!(self.cuda, cuMemAddressReserve(at, size, alignment, 0, 0)) })
    }

    unsafe fn unreserve(&self, at: u64, size: usize) -> Call {
        unsafe { call!(self.cuda, cuMemAddressFree(at, size)) }
    }

    fn create_page(&self, size: usize) -> Call<u64> {
        let properties = page_properties(self.abilities.ordinal, self.abilities.rdma.1);
        out(0, |page| unsafe { call!(self.cuda, cuMemCreate(page, size, &properties, 0)) })
    }

    unsafe fn release_page(&self, page: u64) -> Call {
        unsafe { call!(self.cuda, cuMemRelease(page)) }
    }

    unsafe fn map(&self, at: u64, size: usize, page: u64) -> Call {
        unsafe { call!(self.cuda, cuMemMap(at, size, 0, page, 0)) }
    }

    unsafe fn set_access(&self, at: u64, size: usize, devices: &[i32]) -> Call {
        let flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let all: Vec<_> =
            devices.iter().map(|&id| CUmemAccessDesc { location: location(id), flags }).collect();
        unsafe { call!(self.cuda, cuMemSetAccess(at, size, all.as_ptr(), all.len())) }
    }

    unsafe fn unmap(&self, at: u64, size: usize) -> Call {
        unsafe { call!(self.cuda, cuMemUnmap(at, size)) }
    }

    fn create_stream(&self) -> Call<Handle> {
        let flags = CU_STREAM_NON_BLOCKING;
        handle(|stream| unsafe { call!(self.cuda, cuStreamCreate(stream, flags)) })
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Call {
        unsafe { call!(self.cuda, cuStreamDestroy_v2(stream.0)) }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Call {
        unsafe { call!(self.cuda, cuStreamSynchronize(stream.0)) }
    }

    fn create_event(&self) -> Call<Handle> {
        let flags = CU_EVENT_DISABLE_TIMING;
        handle(|event| unsafe { call!(self.cuda, cuEventCreate(event, flags)) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> Call {
        unsafe { call!(self.cuda, cuEventDestroy_v2(event.0)) }
    }

    unsafe fn record(&self, event: Handle, stream: Handle) -> Call {
        unsafe { call!(self.cuda, cuEventRecord(event.0, stream.0)) }
    }

    unsafe fn query(&self, event: Handle) -> Call<bool> {
        match unsafe { (self.cuda.api.cuEventQuery)(event.0) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            code => self.cuda.check("cuEventQuery", code).map(|()| true),
        }
    }

    unsafe fn wait(&self, stream: Handle, event: Handle) -> Call {
        let flags = CU_EVENT_WAIT_DEFAULT;
        unsafe { call!(self.cuda, cuStreamWaitEvent(stream.0, event.0, flags)) }
    }

    unsafe fn wait_value(&self, stream: Handle, word: u64, value: u64) -> Call {
        let flags = CU_STREAM_WAIT_VALUE_GEQ;
        unsafe { call!(self.cuda, cuStreamWaitValue64_v2(stream.0, word, value, flags)) }
    }

    unsafe fn fill(&self, stream: Handle, at: u64, value: u32, count: usize) -> Call {
        unsafe { call!(self.cuda, cuMemsetD32Async(at, value, count, stream.0)) }
    }

    unsafe fn copy(&self, stream: Handle, to: u64, from: u64, size: usize) -> Call {
        unsafe { call!(self.cuda, cuMemcpyAsync(to, from, size, stream.0)) }
    }

    unsafe fn call_host(&self, stream: Handle, function: *mut HostFunction) -> Call {
        unsafe { call!(self.cuda, cuLaunchHostFunc(stream.0, run_host_function, function.cast())) }
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Call<bool> {
        let none = CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        match unsafe { (self.cuda.api.cuStreamIsCapturing)(stream.0, &raw mut status) } {
            CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            code => self.cuda.check("cuStreamIsCapturing", code).map(|()| status != none),
        }
    }

    unsafe fn capture(&self, stream: Handle) -> Call<Option<Capture>> {
        let (mut id, mut graph) = (0, null_mut());
        let status = out(CU_STREAM_CAPTURE_STATUS_NONE, |status| unsafe {
            let (id, graph) = (&raw mut id, &raw mut graph);
            call!(
                self.cuda,
                extras.cuStreamGetCaptureInfo_v2(
                    stream.0,
                    status,
                    id,
                    graph,
                    null_mut(),
                    null_mut()
                )
            )
        })?;
        Ok((status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
            .then_some(Capture { id, graph: Handle(graph) }))
    }

    unsafe fn after_graph(&self, graph: Handle, function: *mut HostFunction) -> Call {
        let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
        let object = handle(|object| unsafe {
            call!(
                self.cuda,
                extras.cuUserObjectCreate(object, function.cast(), run_host_function, 1, flags)
            )
        })?;
        let flags = CU_GRAPH_USER_OBJECT_MOVE;
        unsafe { call!(self.cuda, extras.cuGraphRetainUserObject(graph.0, object.0, 1, flags)) }
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Call {
        let mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        unsafe { call!(self.cuda, cuStreamBeginCapture_v2(stream.0, mode)) }
    }

    unsafe fn end_capture(&self, stream: Handle) -> Call<Handle> {
        handle(|graph| unsafe { call!(self.cuda, cuStreamEndCapture(stream.0, graph)) })
    }

    unsafe fn instantiate(&self, graph: Handle) -> Call<Handle> {
        handle(|made| unsafe { call!(self.cuda, cuGraphInstantiateWithFlags(made, graph.0, 0)) })
    }

    unsafe fn destroy_graph(&self, graph: Handle) -> Call {
        unsafe { call!(self.cuda, cuGraphDestroy(graph.0)) }
    }

    unsafe fn launch(&self, executable: Handle, stream: Handle) -> Call {
        unsafe { call!(self.cuda, cuGraphLaunch(executable.0, stream.0)) }
    }

    unsafe fn destroy_executable(&self, executable: Handle) -> Call {
        unsafe { call!(self.cuda, cuGraphExecDestroy(executable.0)) }
    }
}
