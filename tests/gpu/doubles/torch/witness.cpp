// What tests read: the counts, and a trace and a device log of the run, as docs/traces.md has them.
//
// The stand-in is loaded first, so the shim's calls of the library come here. They are written down
// as the shim made them, with no word from the pool about what it believes.
#include <dlfcn.h>

#include <string>
#include <utility>

#include "machine.hpp"

namespace {

struct Grant {
  uint64_t address, committed;
};
struct Tensor {
  uint64_t name;
  size_t stream;
};
// The machine's lock guards it.
auto& tensors = *new std::unordered_map<uint64_t, Tensor>;

template <class Function>
Function* real(const char* name) {
  void* library = dlopen("libfencepool.so.0", RTLD_LAZY | RTLD_NOLOAD);
  require(library, "fencepool is not loaded");
  return reinterpret_cast<Function*>(dlsym(library, name));
}
#define REAL(name)                                    \
  ([] {                                               \
    static auto* found = real<decltype(name)>(#name); \
    return found;                                     \
  }())

}  // namespace

RUNTIME fencepool_plugin_alloc(uint64_t size, int device, CUstream stream, Grant* grant) {
  static const bool is_logged = Locked()->trace;
  int status = REAL(fencepool_plugin_alloc)(size, device, stream, grant);
  if (status || !is_logged) return status;
  Locked machine;
  Tensor tensor = tensors[grant->address] = {machine->rows, machine->stream(stream).index};
  machine->row("alloc,%lu,%lu,%zu\n", tensor.name, size, tensor.stream);
  machine->entry("place,%lu,,,\n", grant->address);
  return status;
}

RUNTIME fencepool_plugin_record_stream(uint64_t address, int device, CUstream stream) {
  if (Locked machine; tensors.contains(address)) {
    machine->row("use,%lu,,%zu\n", tensors[address].name, machine->stream(stream).index);
  }
  return REAL(fencepool_plugin_record_stream)(address, device, stream);
}

RUNTIME fencepool_torch_free(uint64_t address) {
  static const bool is_logged = Locked()->trace;
  if (is_logged) {
    Locked machine;
    auto tensor = tensors.extract(address);
    if (tensor) machine->row("free,%lu,,%zu\n", tensor.mapped().name, tensor.mapped().stream);
  }
  return REAL(fencepool_torch_free)(address);
}

// Before the first allocation. Returns 0 if it could make both files.
RUNTIME stand_in_start_log(const char* trace, const char* log) {
  Locked machine;
  if (!(machine->trace = fopen(trace, "we")) || !(machine->log = fopen(log, "we"))) return 1;
  fputs("op,id,size,stream\n", machine->trace);
  fputs("row,action,address,size,stream,event\n", machine->log);
  return 0;
}

RUNTIME stand_in_end_log() {
  Locked machine;
  int failed = 0;
  for (FILE* file :
       {std::exchange(machine->trace, nullptr), std::exchange(machine->log, nullptr)}) {
    failed |= file && (ferror(file) | fclose(file));
  }
  return failed;
}

extern "C" uint64_t stand_in_device_bytes() { return Locked()->used[current_device()]; }
extern "C" uint64_t stand_in_device_peak() { return Locked()->peak; }
extern "C" uint64_t stand_in_driver_calls() { return Locked()->driver_calls; }
extern "C" uint64_t stand_in_polled_waits() { return Locked()->polled_waits; }
