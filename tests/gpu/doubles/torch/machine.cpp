// The machine's devices and contexts, and the answers that PyTorch wants about kernels.
#include "machine.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <string>

namespace stand_in {
namespace {

// Never destroyed, because libraries call it as the process ends.
std::mutex& mutex = *new std::mutex;

constexpr int kDepth = 64;
// The devices of the thread's contexts. The first is current, as after any call of the runtime.
thread_local int contexts[kDepth], depth;
thread_local struct {
  dim3 grid, block;
  size_t shared;
  CUstream stream;
} launch;

constexpr uintptr_t kFirstContext = 0xc0de0;
int device_of(CUcontext context) { return context ? uintptr_t(context) - kFirstContext : 0; }
bool exists(int device) { return device >= 0 && device < Locked()->devices; }

const char* describe(int status) {
  switch (status) {
    case kOk: return "no error";
    case kInvalid: return "invalid argument";
    case kFull: return "out of memory";
    case kNotReady: return "device not ready";
    case kCapturing: return "operation not permitted when stream is capturing";
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: return "a previous error during capture";
    default: return "the stand-in does not support this";
  }
}

// An A100. The runtime and the driver number the attributes alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 8;
    case cudaDevAttrMultiProcessorCount: return 108;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 163 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 164 << 10;
    case cudaDevAttrL2CacheSize: return 40 << 20;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrCooperativeLaunch:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

}  // namespace

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = getenv(name);
  if (!text || !*text) return otherwise;
  char* end;
  uint64_t value = strtoull(text, &end, 10);
  if (*end || *text == '-') {
    fprintf(stderr, "%s is a whole number, not \"%s\"\n", name, text);
    _Exit(2);
  }
  return value;
}

void require(bool holds, const char* contract) {
  if (!holds) fprintf(stderr, "CUDA stand-in: %s\n", contract), abort();
}

int current_device() { return contexts[depth]; }

Machine::Machine() {
  require(devices >= 1 && devices <= kMostDevices, "STAND_IN_DEVICES is from 1 to 8");
  for (int device = 0; device < devices; device++)
    streams.push_back(new Stream{size_t(device), device});
}

Locked::Locked()
    : machine([]() -> Machine& {
        static Machine* one = new Machine;
        return *one;
      }()) {
  mutex.lock();
}

// Host functions run outside the lock, on whichever thread saw their work complete.
Locked::~Locked() {
  std::vector<std::function<void()>> due;
  std::erase_if(machine.callbacks, [&](auto& callback) {
    return machine.is_complete(callback.first) && (due.push_back(callback.second), true);
  });
  mutex.unlock();
  for (auto& callback : due) callback();
}

}  // namespace stand_in

DRIVER cuInit(unsigned) { return kOk; }
DRIVER cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
DRIVER cuDeviceGetCount(int* count) { return give(count, Driver()->devices); }
DRIVER cuDeviceGet(CUdevice* device, int index) {
  return exists(index) ? give(device, index) : CUDA_ERROR_INVALID_DEVICE;
}
DRIVER cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return give(value, attribute(which));
}
DRIVER cuDeviceCanAccessPeer(int* can, CUdevice one, CUdevice other) {
  return give(can, one != other);
}
DRIVER cuCtxEnablePeerAccess(CUcontext, unsigned) { return kOk; }
DRIVER cuDeviceTotalMem(size_t* size, CUdevice) { return give(size, Driver()->capacity); }
DRIVER cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, kFirstContext + device);
}
DRIVER cuDevicePrimaryCtxRelease(CUdevice) { return kOk; }
DRIVER cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  give(flags, 0);
  return give(active, 1);
}
DRIVER cuCtxGetCurrent(CUcontext* context) {
  return give(context, kFirstContext + current_device());
}
DRIVER cuCtxSetCurrent(CUcontext context) { return give(&contexts[depth], device_of(context)); }
DRIVER cuCtxPushCurrent(CUcontext context) {
  Driver counted;
  return depth + 1 == kDepth ? kInvalid : give(&contexts[++depth], device_of(context));
}
DRIVER cuCtxPopCurrent(CUcontext* context) {
  return depth ? give(context, kFirstContext + contexts[depth--]) : CUDA_ERROR_INVALID_CONTEXT;
}
DRIVER cuCtxGetDevice(CUdevice* device) { return give(device, current_device()); }
DRIVER cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return give(context, kFirstContext + Driver()->stream(stream).device);
}
DRIVER cuGetErrorName(CUresult status, const char** text) { return give(text, describe(status)); }
DRIVER cuGetErrorString(CUresult status, const char** text) { return give(text, describe(status)); }

extern "C" const char* cudaGetErrorName(int status) { return describe(status); }
extern "C" const char* cudaGetErrorString(int status) { return describe(status); }
RUNTIME cudaDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
RUNTIME cudaRuntimeGetVersion(int* version) { return give(version, CUDA_VERSION); }
RUNTIME cudaGetDeviceCount(int* count) { return give(count, Locked()->devices); }
RUNTIME cudaGetDevice(int* device) { return give(device, current_device()); }
RUNTIME cudaSetDevice(int index) {
  return exists(index) ? give(&contexts[depth], index) : CUDA_ERROR_INVALID_DEVICE;
}
RUNTIME cudaDeviceCanAccessPeer(int* can, int one, int other) { return give(can, one != other); }
RUNTIME cudaDeviceGetAttribute(int* value, int which, int) { return give(value, attribute(which)); }
RUNTIME cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -5);
}

RUNTIME cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, "Stand-in");
  card->totalGlobalMem = Locked()->capacity;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->unifiedAddressing = card->canMapHostMemory = card->cooperativeLaunch = 1;
  return kOk;
}

// PyTorch asks for many functions that it never calls. One that is missing here fails when called.
DRIVER cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                        CUdriverProcAddressQueryResult* found) {
  static void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  if (!*function) *function = reinterpret_cast<void*>(+[] { return kUnsupported; });
  return give(found, CU_GET_PROC_ADDRESS_SUCCESS);
}
RUNTIME cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t,
                                         CUdriverProcAddressQueryResult* found) {
  return cuGetProcAddress(name, function, 0, 0, found);
}
RUNTIME cudaGetDriverEntryPoint(const char* name, void** function, uint64_t,
                                CUdriverProcAddressQueryResult* found) {
  return cuGetProcAddress(name, function, 0, 0, found);
}

// Kernels and cuBLAS: only the answers that PyTorch reads.

RUNTIME __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, CUstream stream) {
  launch = {grid, block, shared, stream};
  return kOk;
}
RUNTIME __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, CUstream* stream) {
  *grid = launch.grid, *block = launch.block, *shared = launch.shared, *stream = launch.stream;
  return kOk;
}
RUNTIME __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, CUstream on) { return enqueue(on); }
RUNTIME cudaLaunchKernel(void*, dim3, dim3, void**, size_t, CUstream on) { return enqueue(on); }
RUNTIME cudaLaunchKernelExC(const cudaLaunchConfig_t* config) { return enqueue(config->stream); }

RUNTIME cudaFuncGetAttributes(cudaFuncAttributes* kernel) {
  *kernel = {};
  kernel->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  kernel->maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  kernel->ptxVersion = kernel->binaryVersion = 80;
  kernel->numRegs = 32;
  return kOk;
}
RUNTIME cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return give(blocks, 2); }
RUNTIME cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return give(blocks, 2);
}

// PyTorch keeps a workspace for each handle and stream, so handles have to differ.
RUNTIME cublasCreate_v2(void** handle) { return give_handle(handle); }
RUNTIME cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                       void* results, int* count) {
  constexpr size_t kSizeOfResult = 96;
  memset(results, 0, kSizeOfResult);
  return give(count, 1);
}
