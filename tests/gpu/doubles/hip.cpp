// The device as libamdhip64. AMD's header declares every function here, so a wrong signature does
// not build.
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>

#include <utility>

#include "device.hpp"

using namespace device;

const Vendor device::vendor = {"HIP", true, false, true, false};

static_assert(+kInvalidValue == +hipErrorInvalidValue);
static_assert(+kOutOfMemory == +hipErrorOutOfMemory);
static_assert(+kDeinitialized == +hipErrorDeinitialized);
static_assert(+kInvalidDevice == +hipErrorInvalidDevice);
static_assert(+kPeerAlreadyEnabled == +hipErrorPeerAccessAlreadyEnabled);
static_assert(+kNotReady == +hipErrorNotReady);
static_assert(+kNotSupported == +hipErrorNotSupported);
static_assert(+kCaptureInvalidated == +hipErrorStreamCaptureInvalidated);
static_assert(+kCaptureUnjoined == +hipErrorStreamCaptureUnjoined);
static_assert(+kCaptureImplicit == +hipErrorStreamCaptureImplicit);
static_assert(+kGlobal == +hipStreamCaptureModeGlobal);
static_assert(+kRelaxed == +hipStreamCaptureModeRelaxed);
static_assert(hipStreamCaptureStatusActive == 1 && hipStreamCaptureStatusInvalidated == 2);

namespace {

// The double is HIP 6 whichever header it is built with, and that release reordered these fields.
#if HIP_VERSION_MAJOR >= 6
using Properties = hipMemAllocationProp;
#else
struct Properties {
  hipMemAllocationType type;
  hipMemAllocationHandleType requestedHandleType;
  hipMemLocation location;
};
#endif

thread_local int current = 0;
thread_local hipError_t last_error = hipSuccess;

hipError_t any_device(const char* name, const std::function<void(Call&)>& body) {
  // The header has it be the result of the thread's last call, so a success erases it too.
  return last_error = hipError_t(call(name, body));
}

int checked(int device) {
  if (device < 0 || device >= kDevices) refuse(kInvalidDevice);
  return device;
}

int attribute(hipDeviceAttribute_t attribute) {
  switch (attribute) {
    case hipDeviceAttributeManagedMemory:
      return state().settings["managed"];
    case hipDeviceAttributeCanUseStreamWaitValue:
      return state().settings["wait_value"];
    default:
      refuse(kInvalidValue);
  }
}

int device_of(Call& call, const hipMemLocation& location) {
  call.require(location.type == hipMemLocationTypeDevice, "the location is no device");
  return checked(location.id);
}

int device_of(Call& call, const hipMemAllocationProp* raw) {
  auto* properties = reinterpret_cast<const Properties*>(raw);
  call.require(properties->type == hipMemAllocationTypePinned, "the type is not pinned");
  return device_of(call, properties->location);
}

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

#define ANY_DEVICE(...) \
  { return any_device(__func__, [&]([[maybe_unused]] Call& call) { __VA_ARGS__; }); }
#define ON_DEVICE(...) ANY_DEVICE(call.on(current); __VA_ARGS__)

// clang-format off
const char* hipGetErrorName(hipError_t code) {
  switch (code) {
#define NAME(code) case code: return #code;
    NAME(hipErrorInvalidValue) NAME(hipErrorOutOfMemory) NAME(hipErrorNoDevice)
    NAME(hipErrorInvalidDevice) NAME(hipErrorIllegalAddress) NAME(hipErrorLaunchFailure)
    NAME(hipErrorNotSupported)
    default: return "hipErrorUnknown";
  }
}
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipPeekAtLastError() { return last_error; }

// Devices.
hipError_t hipInit(unsigned flags) ANY_DEVICE(call.require(flags == 0, "the flags are not 0"))
hipError_t hipRuntimeGetVersion(int* version) ANY_DEVICE(*version = 60300000)
hipError_t hipGetDeviceCount(int* count) ANY_DEVICE(*count = kDevices)
hipError_t hipGetDevice(int* device) ANY_DEVICE(*device = current)
hipError_t hipSetDevice(int device) ANY_DEVICE(current = checked(device))
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device)
  ANY_DEVICE(checked(device); *value = attribute(which))
hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t device)
  ANY_DEVICE(checked(device); *bytes = state().settings["capacity"])
hipError_t hipDeviceCanAccessPeer(int* can, int device, int owner)
  ANY_DEVICE(*can = checked(device) != checked(owner) && state().settings["peers"])
hipError_t hipDeviceEnablePeerAccess(int owner, unsigned flags)
  ON_DEVICE(call.require(flags == 0, "the flags are not 0"); enable_peer(call, checked(owner)))
hipError_t hipDeviceSynchronize() ON_DEVICE(synchronize_device(call))

// Memory.
hipError_t hipMalloc(void** at, size_t size) ON_DEVICE(*at = pointer(allocate(call, size, Kind::kDevice)))
hipError_t hipMallocManaged(void** at, size_t size, unsigned flags) ON_DEVICE(
  call.require(flags == hipMemAttachGlobal, "the memory is not attached globally");
  call.require(size % 4096 == 0, "the size is no multiple of 4 KiB");
  *at = pointer(allocate(call, size, Kind::kManaged)))
hipError_t hipExtMallocWithFlags(void** at, size_t size, unsigned flags) ON_DEVICE(
  call.require(flags == hipMallocSignalMemory && size == 8, "a signal is 8 bytes");
  *at = pointer(allocate(call, size, Kind::kSignal)))
hipError_t hipFree(void* at) ON_DEVICE(release(call, address(at), false))
hipError_t hipHostMalloc(void** at, size_t size, unsigned flags) ON_DEVICE(
  call.require(flags < 2 * hipHostMallocWriteCombined, "unknown flags");
  *at = pointer(allocate(call, size, Kind::kPinned)))
hipError_t hipHostGetDevicePointer(void** at, void* host, unsigned flags)
  ON_DEVICE(call.require(flags == 0 && block_at(address(host)), "the memory is not pinned"); *at = host)
hipError_t hipHostFree(void* at) ON_DEVICE(release(call, address(at), true))

// Virtual memory.
hipError_t hipMemGetAllocationGranularity(size_t* size, const hipMemAllocationProp* properties,
                                          hipMemAllocationGranularity_flags)
  ANY_DEVICE(device_of(call, properties); if (!state().settings["pages"]) refuse(kNotSupported);
             *size = kPage)
hipError_t hipMemAddressReserve(void** at, size_t size, size_t alignment, void*,
                                unsigned long long flags) ON_DEVICE(
  call.require(flags == 0, "the flags are not 0");
  *at = pointer(reserve(call, size, alignment)))
hipError_t hipMemAddressFree(void* at, size_t size) ON_DEVICE(unreserve(call, {address(at), size}))
hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, size_t size,
                        const hipMemAllocationProp* properties, unsigned long long flags) ON_DEVICE(
  call.require(flags == 0, "the flags are not 0");
  *handle = hipMemGenericAllocationHandle_t(create_physical(call, size, device_of(call, properties), false)))
hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle)
  ON_DEVICE(release_physical(call, address(handle)))
hipError_t hipMemMap(void* at, size_t size, size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long flags) ON_DEVICE(
  call.require(offset == 0 && flags == 0, "the offset or the flags are not 0");
  map(call, {address(at), size}, address(handle)))
hipError_t hipMemSetAccess(void* at, size_t size, const hipMemAccessDesc* access, size_t count)
  ON_DEVICE(
  unsigned readers = 0;
  for (auto* one = access; one < access + count; one++) {
    call.require(one->flags == hipMemAccessFlagsProtReadWrite, "no write access");
    readers |= 1u << device_of(call, one->location);
  }
  set_access(call, {address(at), size}, readers))
hipError_t hipMemUnmap(void* at, size_t size) ON_DEVICE(unmap(call, {address(at), size}))

// Streams and events.
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags)
  ON_DEVICE(*stream = hipStream_t(create_stream(call, !(flags & hipStreamNonBlocking))))
hipError_t hipStreamDestroy(hipStream_t stream) ON_DEVICE(destroy_stream(call, stream))
hipError_t hipStreamSynchronize(hipStream_t stream) ON_DEVICE(synchronize_stream(call, stream))
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags)
  ON_DEVICE(call.require(flags == 0, "the flags are not 0"); wait(call, stream, event))
hipError_t hipStreamWaitValue64(hipStream_t stream, void* at, uint64_t value, unsigned flags,
                                uint64_t mask) ON_DEVICE(
  call.require(flags == hipStreamWaitValueGte && mask == UINT64_MAX, "unknown flags or mask");
  wait_value(call, stream, address(at), value, Kind::kSignal))
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned)
  ON_DEVICE(*event = hipEvent_t(create_event(call)))
hipError_t hipEventDestroy(hipEvent_t event) ON_DEVICE(destroy_event(call, event))
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) ON_DEVICE(record(call, event, stream))
hipError_t hipEventQuery(hipEvent_t event) ANY_DEVICE(query(call, event))

// Work.
hipError_t hipMemsetD32Async(hipDeviceptr_t at, int value, size_t count, hipStream_t stream)
  ON_DEVICE(fill(call, stream, address(at), value, 4, count))
hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind kind,
                          hipStream_t stream) ON_DEVICE(
  call.require(kind == hipMemcpyDefault, "the direction is not left to the driver");
  copy(call, stream, address(to), address(from), size))
hipError_t hipStreamAddCallback(hipStream_t stream, hipStreamCallback_t function, void* data,
                                unsigned flags) ON_DEVICE(
  call.require(flags == 0, "the flags are not 0");
  Work work;
  work.kind = Work::kCallback;
  work.run = [=](int fault) { function(stream, hipError_t(fault), data); };
  enqueue(call, stream, work))

// Graphs.
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode)
  ANY_DEVICE(*mode = hipStreamCaptureMode(exchange_mode(Mode(*mode))))
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode)
  ON_DEVICE(begin_capture(call, stream, Mode(mode)))
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph)
  ON_DEVICE(*graph = nullptr; *graph = hipGraph_t(end_capture(call, stream)))
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status)
  ANY_DEVICE(call.device = current; *status = hipStreamCaptureStatus(capture_status(call, stream)))
hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status,
                                   unsigned long long* id) ON_DEVICE(
  *status = hipStreamCaptureStatus(capture_status(call, stream));
  if (*status == hipStreamCaptureStatusActive) *id = stream_of(call, stream)->capture->id)
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* launchable, hipGraph_t graph, unsigned long long)
  ON_DEVICE(*launchable = hipGraphExec_t(instantiate(call, graph)))
hipError_t hipGraphDestroy(hipGraph_t graph) ON_DEVICE(destroy_graph(call, graph))
hipError_t hipGraphExecDestroy(hipGraphExec_t graph) ON_DEVICE(destroy_graph(call, graph))
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream)
  ON_DEVICE(launch_graph(call, graph, stream))
