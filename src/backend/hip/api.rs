//! The part of `hip_runtime_api.h` that the backend uses, under the header's own names.
//!
//! tests/gpu/doubles/api_to_c.py turns each declaration here into an assertion about the header.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

use crate::backend::gpu::library::tables;

pub type hipError_t = c_int;
pub type hipDeviceAttribute_t = c_int;
pub type hipMemcpyKind = c_int;
pub type hipStreamCaptureMode = c_uint;
pub type hipStreamCaptureStatus = c_int;
pub type hipMemAllocationGranularity_flags = c_int;
pub type hipDeviceptr_t = *mut c_void;
pub type hipStream_t = *mut c_void;
pub type hipEvent_t = *mut c_void;
pub type hipGraph_t = *mut c_void;
pub type hipGraphExec_t = *mut c_void;
pub type hipMemGenericAllocationHandle_t = *mut c_void;
pub type hipStreamCallback_t = unsafe extern "C" fn(hipStream_t, hipError_t, *mut c_void);

pub const hipSuccess: hipError_t = 0;
pub const hipErrorOutOfMemory: hipError_t = 2;
pub const hipErrorNotInitialized: hipError_t = 3;
pub const hipErrorDeinitialized: hipError_t = 4;
pub const hipErrorECCNotCorrectable: hipError_t = 214;
pub const hipErrorNotReady: hipError_t = 600;
pub const hipErrorIllegalAddress: hipError_t = 700;
pub const hipErrorLaunchTimeOut: hipError_t = 702;
pub const hipErrorPeerAccessAlreadyEnabled: hipError_t = 704;
pub const hipErrorAssert: hipError_t = 710;
pub const hipErrorLaunchFailure: hipError_t = 719;
pub const hipErrorNotSupported: hipError_t = 801;
pub const hipErrorStreamCaptureImplicit: hipError_t = 906;

pub const hipDeviceAttributeManagedMemory: hipDeviceAttribute_t = 24;
pub const hipDeviceAttributeCanUseStreamWaitValue: hipDeviceAttribute_t = 10013;
pub const hipHostMallocPortable: c_uint = 1;
pub const hipHostMallocMapped: c_uint = 2;
pub const hipHostMallocWriteCombined: c_uint = 4;
pub const hipMemAttachGlobal: c_uint = 1;
pub const hipMallocSignalMemory: c_uint = 2;
pub const hipMemcpyDefault: hipMemcpyKind = 4;
pub const hipStreamNonBlocking: c_uint = 1;
pub const hipEventDisableTiming: c_uint = 2;
pub const hipStreamWaitValueGte: c_uint = 0;
pub const hipStreamCaptureModeThreadLocal: hipStreamCaptureMode = 1;
pub const hipStreamCaptureModeRelaxed: hipStreamCaptureMode = 2;
pub const hipStreamCaptureStatusNone: hipStreamCaptureStatus = 0;
pub const hipStreamCaptureStatusActive: hipStreamCaptureStatus = 1;
pub const hipMemAllocationTypePinned: c_int = 1;
pub const hipMemLocationTypeDevice: c_int = 1;
pub const hipMemAccessFlagsProtReadWrite: c_int = 3;
pub const hipMemAllocationGranularityRecommended: hipMemAllocationGranularity_flags = 1;

#[repr(C)]
pub struct hipMemLocation {
    pub r#type: c_int,
    pub id: c_int,
}

#[repr(C)]
pub struct hipMemAccessDesc {
    pub location: hipMemLocation,
    pub flags: c_int,
}

/// Since HIP 6. Before it, the fields were in another order.
#[repr(C)]
pub struct hipMemAllocationProp {
    pub r#type: c_int,
    pub requestedHandleType: c_int,
    pub location: hipMemLocation,
    pub win32HandleMetaData: *mut c_void,
    pub allocFlags: c_uint,
}

tables! {
    struct Core {
        fn hipInit(c_uint) -> hipError_t;
        fn hipRuntimeGetVersion(*mut c_int) -> hipError_t;
        fn hipGetErrorName(hipError_t) -> *const c_char;
        fn hipGetLastError() -> hipError_t;
        fn hipPeekAtLastError() -> hipError_t;
        fn hipDeviceTotalMem(*mut usize, c_int) -> hipError_t;
        fn hipDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> hipError_t;
        fn hipDeviceEnablePeerAccess(c_int, c_uint) -> hipError_t;
        fn hipGetDeviceCount(*mut c_int) -> hipError_t;
        fn hipGetDevice(*mut c_int) -> hipError_t;
        fn hipSetDevice(c_int) -> hipError_t;
        fn hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int) -> hipError_t;
        fn hipMalloc(*mut *mut c_void, usize) -> hipError_t;
        fn hipMallocManaged(*mut *mut c_void, usize, c_uint) -> hipError_t;
        fn hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint) -> hipError_t;
        fn hipFree(*mut c_void) -> hipError_t;
        fn hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
        fn hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, c_uint) -> hipError_t;
        fn hipHostFree(*mut c_void) -> hipError_t;
        fn hipStreamCreateWithFlags(*mut hipStream_t, c_uint) -> hipError_t;
        fn hipStreamDestroy(hipStream_t) -> hipError_t;
        fn hipStreamSynchronize(hipStream_t) -> hipError_t;
        fn hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> hipError_t;
        fn hipStreamWaitValue64(hipStream_t, *mut c_void, u64, c_uint, u64) -> hipError_t;
        fn hipStreamAddCallback(hipStream_t, hipStreamCallback_t, *mut c_void, c_uint) -> hipError_t;
        fn hipEventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
        fn hipEventDestroy(hipEvent_t) -> hipError_t;
        fn hipEventRecord(hipEvent_t, hipStream_t) -> hipError_t;
        fn hipEventQuery(hipEvent_t) -> hipError_t;
        fn hipMemsetD32Async(hipDeviceptr_t, c_int, usize, hipStream_t) -> hipError_t;
        fn hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t)
            -> hipError_t;
        fn hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode) -> hipError_t;
        fn hipStreamIsCapturing(hipStream_t, *mut hipStreamCaptureStatus) -> hipError_t;
        fn hipStreamGetCaptureInfo(hipStream_t, *mut hipStreamCaptureStatus, *mut c_ulonglong)
            -> hipError_t;
        fn hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) -> hipError_t;
        fn hipStreamEndCapture(hipStream_t, *mut hipGraph_t) -> hipError_t;
        fn hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong) -> hipError_t;
        fn hipGraphDestroy(hipGraph_t) -> hipError_t;
        fn hipGraphLaunch(hipGraphExec_t, hipStream_t) -> hipError_t;
        fn hipGraphExecDestroy(hipGraphExec_t) -> hipError_t;
    }

    struct Paging {
        fn hipMemGetAllocationGranularity(
            *mut usize, *const hipMemAllocationProp, hipMemAllocationGranularity_flags
        ) -> hipError_t;
        fn hipMemAddressReserve(*mut *mut c_void, usize, usize, *mut c_void, c_ulonglong)
            -> hipError_t;
        fn hipMemAddressFree(*mut c_void, usize) -> hipError_t;
        fn hipMemCreate(
            *mut hipMemGenericAllocationHandle_t, usize, *const hipMemAllocationProp, c_ulonglong
        ) -> hipError_t;
        fn hipMemRelease(hipMemGenericAllocationHandle_t) -> hipError_t;
        fn hipMemMap(*mut c_void, usize, usize, hipMemGenericAllocationHandle_t, c_ulonglong)
            -> hipError_t;
        fn hipMemSetAccess(*mut c_void, usize, *const hipMemAccessDesc, usize) -> hipError_t;
        fn hipMemUnmap(*mut c_void, usize) -> hipError_t;
    }
}
