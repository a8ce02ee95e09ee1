// The library's entry points for the full allocator. capi/src/torch/plugin.rs defines them.
#pragma once

#include <c10/util/Exception.h>
#include <fencepool.h>

#include <cstdio>
#include <string>

extern "C" {

struct fencepool_grant {
  uint64_t address, committed;
};

fencepool_status fencepool_plugin_alloc(uint64_t size, int device, void* stream, fencepool_grant*);
fencepool_status fencepool_plugin_record_stream(void* pointer, int device, void* stream);
fencepool_status fencepool_plugin_alloc_segment(uint64_t size, int device, fencepool_grant*);
fencepool_status fencepool_plugin_free_segment(void* pointer, int device);

uint64_t fencepool_plugin_committed(int device);
uint64_t fencepool_plugin_limit(int device);
fencepool_status fencepool_plugin_spare(int device, uint64_t* bytes);
fencepool_status fencepool_plugin_set_limit(int device, uint64_t bytes);
fencepool_status fencepool_plugin_trim(int device, uint64_t bytes);
fencepool_status fencepool_plugin_empty_cache();
fencepool_status fencepool_plugin_allow_peer(int device, int peer);

void fencepool_plugin_stream_created(uintptr_t stream);
fencepool_status fencepool_plugin_event_recorded(uintptr_t event, int device, uintptr_t stream);
fencepool_status fencepool_plugin_event_awaited(uintptr_t event, int device, uintptr_t stream);
fencepool_status fencepool_plugin_event_deleted(uintptr_t event);
fencepool_status fencepool_plugin_synchronizing_stream(int device, uintptr_t stream);
fencepool_status fencepool_plugin_synchronizing_device(int device);
fencepool_status fencepool_plugin_begin_capture();
fencepool_status fencepool_plugin_end_capture();

}  // extern "C"

namespace fencepool {

inline void check(fencepool_status status) {
  if (status == FENCEPOOL_OK) return;
  C10_THROW_ERROR(Error, std::string("fencepool: ") + fencepool_error_message());
}

// For destructors, which cannot throw.
inline void report(fencepool_status status) {
  if (status != FENCEPOOL_OK) std::fprintf(stderr, "fencepool: %s\n", fencepool_error_message());
}

inline bool is_shortage(fencepool_status status) {
  return status == FENCEPOOL_OUT_OF_MEMORY || status == FENCEPOOL_TOO_LARGE ||
         status == FENCEPOOL_TIMED_OUT;
}

}  // namespace fencepool
