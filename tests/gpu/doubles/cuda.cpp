// The device as libcuda. cuda.h declares every function here, so a wrong signature does not build.
#include <cuda.h>

#include <cstdio>

#include "device.hpp"

using namespace device;

const Vendor device::vendor = {"CUDA", false, true, false, true};

static_assert(+kInvalidValue == +CUDA_ERROR_INVALID_VALUE);
static_assert(+kOutOfMemory == +CUDA_ERROR_OUT_OF_MEMORY);
static_assert(+kDeinitialized == +CUDA_ERROR_DEINITIALIZED);
static_assert(+kInvalidDevice == +CUDA_ERROR_INVALID_DEVICE);
static_assert(+kPeerUnsupported == +CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
static_assert(+kPeerAlreadyEnabled == +CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
static_assert(+kNotReady == +CUDA_ERROR_NOT_READY);
static_assert(+kNotSupported == +CUDA_ERROR_NOT_SUPPORTED);
static_assert(+kCaptureInvalidated == +CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
static_assert(+kCaptureUnjoined == +CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
static_assert(+kCaptureImplicit == +CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
static_assert(+kGlobal == +CU_STREAM_CAPTURE_MODE_GLOBAL);
static_assert(+kRelaxed == +CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(CU_STREAM_CAPTURE_STATUS_ACTIVE == 1 && CU_STREAM_CAPTURE_STATUS_INVALIDATED == 2);

struct CUctx_st {
  int device, retained;
};
struct CUuserObject_st {
  CUhostFn destroy;
  void* data;
};
struct CUmod_st {
  std::string ptx;
};

namespace {

bool initialised = false;
CUctx_st contexts[kDevices] = {{0, 0}, {1, 0}};
constexpr int kDepth = 16;
thread_local CUcontext stack[kDepth];
thread_local int depth = 0;

CUresult any_context(const char* name, const std::function<void(Call&)>& body) {
  return CUresult(call(name, [&](Call& call) {
    call.require(initialised, "cuInit has not been called");
    body(call);
  }));
}

CUresult in_context(const char* name, const std::function<void(Call&)>& body) {
  return any_context(name, [&](Call& call) {
    call.require(depth > 0, "no context is current");
    call.require(stack[depth - 1]->retained > 0, "the current context has been released");
    call.on(stack[depth - 1]->device);
    body(call);
  });
}

CUctx_st& context_of(CUdevice device) {
  if (device < 0 || device >= kDevices) refuse(kInvalidDevice);
  return contexts[device];
}

void push(Call& call, CUcontext context) {
  call.require(context == &contexts[0] || context == &contexts[1], "no such context");
  call.require(depth < kDepth, "contexts are pushed and not popped");
  stack[depth++] = context;
}

int attribute(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return state().settings["pages"];
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
      return state().settings["managed"];
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
      return state().settings["wait_value"];
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return state().settings["rdma"];
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return 1;
    default:
      refuse(kInvalidValue);
  }
}

int device_of(Call& call, const CUmemLocation& location) {
  call.require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the location is no device");
  return context_of(location.id).device;
}

int device_of(Call& call, const CUmemAllocationProp* properties) {
  call.require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, "the type is not pinned");
  return device_of(call, properties->location);
}

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace

#define ANY_CONTEXT(...) \
  { return any_context(__func__, [&]([[maybe_unused]] Call& call) { __VA_ARGS__; }); }
#define IN_CONTEXT(...) \
  { return in_context(__func__, [&]([[maybe_unused]] Call& call) { __VA_ARGS__; }); }

// For tests: the device of this thread's context, or -1 if it has none.
extern "C" int double_current_device(int* device);
int double_current_device(int* device) {
  *device = depth > 0 ? stack[depth - 1]->device : -1;
  return 0;
}

// clang-format off
CUresult cuInit(unsigned flags) {
  return CUresult(call(__func__, [&](Call& call) {
    call.require(flags == 0, "the flags are not 0");
    initialised = true;
  }));
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  switch (code) {
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS;
    NAME(CUDA_ERROR_INVALID_VALUE) NAME(CUDA_ERROR_OUT_OF_MEMORY) NAME(CUDA_ERROR_DEINITIALIZED)
    NAME(CUDA_ERROR_NO_DEVICE) NAME(CUDA_ERROR_INVALID_DEVICE) NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    NAME(CUDA_ERROR_LAUNCH_FAILED) NAME(CUDA_ERROR_NOT_SUPPORTED) NAME(CUDA_ERROR_UNKNOWN)
    default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuGetErrorString(CUresult code, const char** text) { return cuGetErrorName(code, text); }

// Devices and contexts.
CUresult cuDeviceGetCount(int* count) ANY_CONTEXT(*count = kDevices)
CUresult cuDeviceGet(CUdevice* device, int ordinal) ANY_CONTEXT(*device = context_of(ordinal).device)
CUresult cuDeviceGetName(char* name, int size, CUdevice device)
  ANY_CONTEXT(snprintf(name, size, "driver double %d", device))
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device)
  ANY_CONTEXT(context_of(device); *value = attribute(which))
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) ANY_CONTEXT(*bytes = state().settings["capacity"])
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device)
  ANY_CONTEXT(*context = &context_of(device); (*context)->retained++)
CUresult cuDevicePrimaryCtxRelease(CUdevice device) ANY_CONTEXT(
  call.require(context_of(device).retained > 0, "the context is not retained");
  context_of(device).retained--)
CUresult cuCtxGetCurrent(CUcontext* context) ANY_CONTEXT(*context = depth ? stack[depth - 1] : nullptr)
CUresult cuCtxSetCurrent(CUcontext context) ANY_CONTEXT(
  if (depth > 0) depth--;
  if (context) push(call, context))
CUresult cuCtxPushCurrent(CUcontext context) ANY_CONTEXT(push(call, context))
CUresult cuCtxPopCurrent(CUcontext* context) ANY_CONTEXT(
  call.require(depth > 0, "no context is current");
  depth--;
  if (context) *context = stack[depth])
CUresult cuCtxGetDevice(CUdevice* device) IN_CONTEXT(*device = call.device)
CUresult cuCtxEnablePeerAccess(CUcontext owner, unsigned flags)
  IN_CONTEXT(call.require(flags == 0, "the flags are not 0"); enable_peer(call, owner->device))
CUresult cuCtxSynchronize() IN_CONTEXT(
  for (auto& stream : state().running) call.require(!stream->capture, "a stream is capturing");
  synchronize_device(call))

// Memory.
CUresult cuMemGetInfo(size_t* free, size_t* total)
  IN_CONTEXT(*total = state().settings["capacity"]; *free = *total - state().used[call.device])
CUresult cuMemAlloc(CUdeviceptr* at, size_t size) IN_CONTEXT(*at = allocate(call, size, Kind::kDevice))
CUresult cuMemAllocManaged(CUdeviceptr* at, size_t size, unsigned flags) IN_CONTEXT(
  call.require(flags == CU_MEM_ATTACH_GLOBAL, "the memory is not attached globally");
  *at = allocate(call, size, Kind::kManaged))
CUresult cuMemFree(CUdeviceptr at) IN_CONTEXT(release(call, at, false))
CUresult cuMemHostAlloc(void** at, size_t size, unsigned flags) IN_CONTEXT(
  call.require(flags < 2 * CU_MEMHOSTALLOC_WRITECOMBINED, "unknown flags");
  *at = reinterpret_cast<void*>(allocate(call, size, Kind::kPinned)))
CUresult cuMemHostGetDevicePointer(CUdeviceptr* at, void* host, unsigned flags) IN_CONTEXT(
  call.require(flags == 0 && block_at(address(host)), "the memory is not pinned");
  *at = address(host))
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr at) IN_CONTEXT(
  const Block* block = block_at(at);
  if (block && which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    *static_cast<CUdeviceptr*>(value) = at;
  } else if (block && which == CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE) {
    bool page = block->kind == Kind::kPage;
    *static_cast<int*>(value) = page ? state().physical.at(block->handle).rdma : state().settings["rdma"];
  } else {
    refuse(kInvalidValue);
  })
CUresult cuMemFreeHost(void* at) IN_CONTEXT(release(call, address(at), true))

// The driver's own stream-ordered allocator, as far as cudarc and the benchmark need. It caches nothing.
CUresult cuMemAllocAsync(CUdeviceptr* at, size_t size, CUstream stream)
  IN_CONTEXT(stream_of(call, stream); *at = size ? allocate(call, size, Kind::kDevice) : 0)
CUresult cuMemFreeAsync(CUdeviceptr at, CUstream stream)
  IN_CONTEXT(if (at) release_in_order(call, at, stream))
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device)
  ANY_CONTEXT(*pool = reinterpret_cast<CUmemoryPool>(&context_of(device)))
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute which, void*) ANY_CONTEXT(
  if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) state().peak = state().used[0];
  else if (which != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) refuse(kInvalidValue))
CUresult cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute which, void* value) ANY_CONTEXT(
  if (which != CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) refuse(kInvalidValue);
  *static_cast<cuuint64_t*>(value) = state().peak)
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) ANY_CONTEXT()

// Virtual memory.
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags)
  ANY_CONTEXT(device_of(call, properties); *size = kPage)
CUresult cuMemAddressReserve(CUdeviceptr* at, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long flags)
  IN_CONTEXT(call.require(flags == 0, "the flags are not 0"); *at = reserve(call, size, alignment))
CUresult cuMemAddressFree(CUdeviceptr at, size_t size) IN_CONTEXT(unreserve(call, {at, size}))
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) IN_CONTEXT(
  call.require(flags == 0, "the flags are not 0");
  *handle = create_physical(call, size, device_of(call, properties),
                            properties->allocFlags.gpuDirectRDMACapable))
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) IN_CONTEXT(release_physical(call, handle))
CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) IN_CONTEXT(
  call.require(offset == 0 && flags == 0, "the offset or the flags are not 0");
  map(call, {at, size}, handle))
CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc* access, size_t count)
  IN_CONTEXT(
  unsigned readers = 0;
  for (auto* one = access; one < access + count; one++) {
    call.require(one->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "no write access");
    readers |= 1u << device_of(call, one->location);
  }
  set_access(call, {at, size}, readers))
CUresult cuMemUnmap(CUdeviceptr at, size_t size) IN_CONTEXT(unmap(call, {at, size}))

// Streams and events.
CUresult cuStreamCreate(CUstream* stream, unsigned flags)
  IN_CONTEXT(*stream = CUstream(create_stream(call, !(flags & CU_STREAM_NON_BLOCKING))))
CUresult cuStreamDestroy(CUstream stream) IN_CONTEXT(destroy_stream(call, stream))
CUresult cuStreamGetId(CUstream stream, unsigned long long* id)
  IN_CONTEXT(*id = stream_of(call, stream)->id)
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context)
  IN_CONTEXT(*context = &contexts[stream_of(call, stream)->device])
CUresult cuStreamSynchronize(CUstream stream) IN_CONTEXT(synchronize_stream(call, stream))
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
  IN_CONTEXT(call.require(flags == CU_EVENT_WAIT_DEFAULT, "unknown flags"); wait(call, stream, event))
CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr at, cuuint64_t value, unsigned flags)
  IN_CONTEXT(call.require(flags == CU_STREAM_WAIT_VALUE_GEQ, "unknown flags");
             wait_value(call, stream, at, value, Kind::kPinned))
CUresult cuEventCreate(CUevent* event, unsigned) IN_CONTEXT(*event = CUevent(create_event(call)))
CUresult cuEventDestroy(CUevent event) IN_CONTEXT(destroy_event(call, event))
CUresult cuEventRecord(CUevent event, CUstream stream) IN_CONTEXT(record(call, event, stream))
CUresult cuEventQuery(CUevent event) ANY_CONTEXT(query(call, event))
CUresult cuEventSynchronize(CUevent event) IN_CONTEXT(synchronize_event(call, event))

// Work.
CUresult cuMemsetD8Async(CUdeviceptr at, unsigned char value, size_t count, CUstream stream)
  IN_CONTEXT(fill(call, stream, at, value, 1, count))
CUresult cuMemsetD32Async(CUdeviceptr at, unsigned value, size_t count, CUstream stream)
  IN_CONTEXT(fill(call, stream, at, value, 4, count))
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
  IN_CONTEXT(copy(call, stream, to, from, size))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
  IN_CONTEXT(copy(call, stream, to, from, size))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream)
  IN_CONTEXT(copy(call, stream, to, address(from), size))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream)
  IN_CONTEXT(copy(call, stream, address(to), from, size))
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) IN_CONTEXT(
  Work work;
  work.kind = Work::kHostFunction;
  work.run = [=](int) { function(data); };
  enqueue(call, stream, work))
CUresult cuModuleLoadData(CUmodule* module, const void* image)
  IN_CONTEXT(*module = new CUmod_st{static_cast<const char*>(image)})
CUresult cuModuleUnload(CUmodule module) IN_CONTEXT(delete module)
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) IN_CONTEXT(
  if (module->ptx.find(std::string(".entry ") + name + "(") == std::string::npos) {
    refuse(CUDA_ERROR_NOT_FOUND);
  }
  call.require(kernel_named(name), "the kernel has no twin in kernels.cpp");
  *function = reinterpret_cast<CUfunction>(kernel_named(name)))
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** parameters, void**)
  IN_CONTEXT(
  call.require(blocks > 0 && threads > 0 && threads <= 1024, "no such launch shape");
  enqueue(call, stream, reinterpret_cast<Kernel>(function)(parameters, size_t{blocks} * threads)))

// Graphs.
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode)
  ANY_CONTEXT(*mode = CUstreamCaptureMode(exchange_mode(Mode(*mode))))
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
  IN_CONTEXT(begin_capture(call, stream, Mode(mode)))
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph)
  IN_CONTEXT(*graph = nullptr; *graph = CUgraph(end_capture(call, stream)))
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status)
  ANY_CONTEXT(if (depth > 0) call.device = stack[depth - 1]->device;
              *status = CUstreamCaptureStatus(capture_status(call, stream)))
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode**, size_t*) IN_CONTEXT(
  *status = CUstreamCaptureStatus(capture_status(call, stream));
  if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  if (id) *id = stream_of(call, stream)->capture->id;
  if (graph) *graph = CUgraph(stream_of(call, stream)->capture.get()))
CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned count,
                            unsigned flags) IN_CONTEXT(
  call.require(count == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, "unknown count or flags");
  *object = new CUuserObject_st{destroy, data})
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags)
  IN_CONTEXT(
  call.require(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, "the reference is not moved");
  retain(call, graph, object->destroy, object->data);
  delete object)
CUresult cuGraphInstantiateWithFlags(CUgraphExec* launchable, CUgraph graph, unsigned long long)
  IN_CONTEXT(*launchable = CUgraphExec(instantiate(call, graph)))
CUresult cuGraphDestroy(CUgraph graph) IN_CONTEXT(destroy_graph(call, graph))
CUresult cuGraphExecDestroy(CUgraphExec graph) IN_CONTEXT(destroy_graph(call, graph))
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) IN_CONTEXT(launch_graph(call, graph, stream))
