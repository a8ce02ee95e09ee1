// The entry points of PyTorch's pluggable allocator. PyTorch does not check for null, so a failure
// has to be one of its own exceptions, and this is compiled against the PyTorch that loads it.
#include <c10/util/Exception.h>
#include <fencepool.h>

#include <cstdio>
#include <functional>
#include <string>
#include <utility>

namespace {

[[noreturn]] void fail(const std::string& cause) { C10_THROW_ERROR(Error, "fencepool: " + cause); }

void check(fencepool_status status) {
  if (status != FENCEPOOL_OK) fail(fencepool_error_message());
}

}  // namespace

extern "C" {

void* fencepool_shim_alloc(size_t size, int device, void* stream) {
  void* pointer;
  fencepool_status status = fencepool_torch_alloc(size, device, stream, &pointer);
  if (status == FENCEPOOL_OUT_OF_MEMORY || status == FENCEPOOL_TOO_LARGE ||
      status == FENCEPOOL_TIMED_OUT) {
    // Libraries that retry with a smaller batch look for the first four words.
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. fencepool, device " +
                                          std::to_string(device) + ": " + fencepool_error_message());
  }
  check(status);
  return pointer;
}

// Destructors call this, so it cannot throw.
void fencepool_shim_free(void* pointer, size_t, int, void*) {
  if (fencepool_torch_free(pointer) != FENCEPOOL_OK) {
    std::fprintf(stderr, "fencepool: %s\n", fencepool_error_message());
  }
}

void fencepool_shim_record_stream(void* pointer, void* stream) {
  check(fencepool_torch_record_stream(pointer, stream));
}

void fencepool_shim_empty_cache() { check(fencepool_torch_empty_cache()); }

// Called ahead of a capture. A graph would go on using memory that the pool had handed to others.
void fencepool_shim_begin_private_pool(int, std::pair<unsigned long long, unsigned long long>,
                                       std::function<bool(void*)>) {
  fail("CUDA graphs and torch.cuda.MemPool cannot be used with this allocator");
}

}  // extern "C"
