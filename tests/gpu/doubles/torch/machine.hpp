// A stand-in for CUDA's runtime and driver that PyTorch's CUDA build runs on.
//
// Unlike the doubles beside it, it holds no bytes and runs no work, so a model of any size fits. It
// keeps memory as addresses, and streams and events as vector clocks. build.sh adds a stub for
// every other function that PyTorch imports. docs/pytorch.md lists the settings.
//
// PyTorch orders its streams through the runtime, and the pool through the driver. So the driver's
// calls are the ones that are counted, logged and held to the contracts.
#pragma once

#include <cuda.h>
#include <driver_types.h>

#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

// The runtime and the driver give the same numbers to every status that is used here.
#define RUNTIME extern "C" int
#define DRIVER extern "C" CUresult

namespace stand_in {

constexpr uint64_t kPage = 2 << 20;
// Linux maps nothing here unasked, so host code that touches device memory faults.
constexpr uint64_t kFirstAddress = 1ull << 44, kLastAddress = 5ull << 44;
constexpr int kMostDevices = 8;
constexpr CUresult kOk = CUDA_SUCCESS, kInvalid = CUDA_ERROR_INVALID_VALUE;
constexpr CUresult kFull = CUDA_ERROR_OUT_OF_MEMORY, kNotReady = CUDA_ERROR_NOT_READY;
constexpr CUresult kUnsupported = CUDA_ERROR_NOT_SUPPORTED;
constexpr CUresult kCapturing = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;

// For each stream, how much of its work is covered.
using Clock = std::vector<uint64_t>;

struct Stream {
  size_t index;
  int device, priority = 0;
  Clock clock = {};
  uint64_t capture = 0;
  bool handle_is_free = false;
};

struct Physical {
  uint64_t size;
  int device;
  int holders = 1;       // Its handle, and each mapping.
  uint64_t address = 0;  // Of its newest mapping.
};

struct Mapping {
  uint64_t size;
  int device;
  uint64_t handle = 0;  // 0 for memory from `cuMemAlloc`.
  std::set<int> readers = {};
};

uint64_t setting(const char* name, uint64_t otherwise);

struct Machine {
  const bool late = setting("STAND_IN_LATE", 1);
  const uint64_t capacity = setting("STAND_IN_CAPACITY", 80ull << 30);
  const int devices = setting("STAND_IN_DEVICES", 1);

  uint64_t next_address = kFirstAddress, next_handle = 1, used[kMostDevices] = {}, peak = 0;
  std::map<uint64_t, Mapping> mappings;
  std::map<uint64_t, uint64_t> pinned;  // Sizes by address.
  std::unordered_map<uint64_t, Physical> physical;

  std::vector<Stream*> streams;  // Each device's default stream comes first.
  Clock host;                    // What the host has waited for.
  uint64_t work = 0, polled_waits = 0, driver_calls = 0;
  std::set<uint64_t> strict_captures, broken_captures;
  std::vector<std::pair<Clock, std::function<void()>>> callbacks;

  FILE *trace = nullptr, *log = nullptr;
  uint64_t rows = 0;

  Machine();
  Stream& stream(CUstream handle);
  const Clock& enqueue(Stream& on);
  bool is_complete(const Clock& clock) const;
  // Whether a capture forbids this thread the calls that might wait, which then breaks it.
  bool is_forbidden();

  // A row of the trace: what PyTorch did.
  template <class... Values>
  void row(const char* format, Values... values) {
    if (trace) rows++, fprintf(trace, format, values...);
  }
  // An entry of the device log: what the pool did.
  template <class... Values>
  void entry(const char* format, Values... values) {
    if (log) fprintf(log, "%lu,", rows), fprintf(log, format, values...);
  }
};

// The machine, for the length of one call.
class Locked {
  Machine& machine;

 public:
  Locked();
  Locked(const Locked&) = delete;
  ~Locked();
  Machine* operator->() { return &machine; }
};

// The same, for a call of the driver.
struct Driver : Locked {
  Driver() { (*this)->driver_calls++; }
};

int current_device();
// Ends the process with this message, unless the contract holds.
void require(bool holds, const char* contract);
CUresult enqueue(CUstream stream);
CUresult synchronize_stream(CUstream stream);
CUresult synchronize_device();

template <class To, class Value>
CUresult give(To* to, Value value) {
  if (to) *to = (To)value;
  return kOk;
}

template <class To>
CUresult give_handle(To* to) {
  return give(to, Locked()->next_handle++ << 4);
}

}  // namespace stand_in

using namespace stand_in;
