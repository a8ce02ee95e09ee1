// Memory. That of a device is addresses and a count.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "machine.hpp"

namespace {

// Reads up to this size give zeros. Larger ones are skipped, so that they cost no host memory.
constexpr size_t kLargestRead = 65536;

bool is_on_device(uint64_t address) { return address >= kFirstAddress && address < kLastAddress; }

// 0 if there are no more.
uint64_t take_addresses(Locked& machine, uint64_t size, uint64_t alignment) {
  uint64_t start = (machine->next_address + alignment - 1) / alignment * alignment;
  if (start > kLastAddress || size > kLastAddress - start) return 0;
  machine->next_address = start + size;
  return start;
}

bool charge(Locked& machine, int device, uint64_t size) {
  if (size > machine->capacity - machine->used[device]) return false;
  machine->peak = std::max(machine->peak, machine->used[device] += size);
  return true;
}

void let_go(Locked& machine, uint64_t handle) {
  Physical& page = machine->physical.at(handle);
  if (--page.holders) return;
  machine->used[page.device] -= page.size;
  machine->physical.erase(handle);
}

// The mappings that cover a range with no gap, or none.
std::vector<std::pair<uint64_t, Mapping*>> covering(Locked& machine, uint64_t start,
                                                    uint64_t size) {
  std::vector<std::pair<uint64_t, Mapping*>> found;
  auto next = machine->mappings.upper_bound(start);
  if (next != machine->mappings.begin()) --next;
  for (uint64_t at = start; at < start + size; at = next->first + next->second.size, ++next) {
    if (next == machine->mappings.end() || at - next->first >= next->second.size) return {};
    found.emplace_back(next->first, &next->second);
  }
  return found;
}

// `stream` is about to touch these bytes.
void touch(CUstream stream, uint64_t address, size_t size) {
  if (!is_on_device(address) || !size) return;
  Locked machine;
  auto found = covering(machine, address, size);
  require(!found.empty(), "a copy or a fill touches memory that is not mapped");
  for (auto [_, mapping] : found) {
    bool is_open = !mapping->handle || mapping->readers.contains(machine->stream(stream).device);
    require(is_open, "a copy or a fill touches a page that its device has no access to");
  }
}

CUresult allocate(Locked&& machine, CUdeviceptr* address, size_t size) {
  if (machine->is_forbidden()) return kCapturing;
  if (!size) return give(address, 0);
  *address =
      size <= machine->capacity ? take_addresses(machine, size, size < kPage ? 512 : kPage) : 0;
  if (!*address || !charge(machine, current_device(), size)) return kFull;
  machine->mappings[*address] = {size, current_device()};
  machine->entry("commit,%llu,%zu,,\n", *address, size);
  return kOk;
}

}  // namespace

DRIVER cuMemGetInfo(size_t* free, size_t* total) {
  Driver machine;
  give(total, machine->capacity);
  return give(free, machine->capacity - machine->used[current_device()]);
}

DRIVER cuMemAlloc(CUdeviceptr* address, size_t size) { return allocate(Driver(), address, size); }

// As on a GPU, it waits for the whole device.
DRIVER cuMemFree(CUdeviceptr address) {
  if (!address) return kOk;
  if (Locked()->is_forbidden()) return kCapturing;
  if (Locked()->strict_captures.empty()) synchronize_device();
  Driver machine;
  auto block = machine->mappings.extract(address);
  if (!block) return kInvalid;
  machine->used[block.mapped().device] -= block.mapped().size;
  machine->entry("decommit,%llu,%lu,,\n", address, block.mapped().size);
  return kOk;
}

DRIVER cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                     CUmemAllocationGranularity_flags) {
  return give(size, kPage);
}

DRIVER cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr,
                           unsigned long long) {
  Driver machine;
  *address = take_addresses(machine, size, std::max(alignment, kPage));
  return *address ? kOk : kFull;
}
DRIVER cuMemAddressFree(CUdeviceptr, size_t) { return kOk; }

DRIVER cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                   const CUmemAllocationProp* properties, unsigned long long) {
  Driver machine;
  if (!size || size % kPage) return kInvalid;
  if (!charge(machine, properties->location.id, size)) return kFull;
  machine->physical[*handle = machine->next_handle++] = {size, properties->location.id};
  return kOk;
}

DRIVER cuMemRelease(CUmemGenericAllocationHandle handle) {
  Driver machine;
  if (!machine->physical.contains(handle)) return kInvalid;
  let_go(machine, handle);
  return kOk;
}

DRIVER cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                CUmemGenericAllocationHandle handle, unsigned long long) {
  Driver machine;
  auto found = machine->physical.find(handle);
  if (found == machine->physical.end() || found->second.size != size) return kInvalid;
  if (offset || address % kPage) return kInvalid;
  if (auto last = machine->mappings.lower_bound(address + size);
      last != machine->mappings.begin()) {
    if (--last; last->first + last->second.size > address) return kInvalid;
  }
  Physical& page = found->second;
  if (page.address) machine->entry("retire,%lu,%zu,,\n", page.address, size);
  machine->entry("%s,%llu,%zu,,\n", page.address ? "remap" : "commit", address, size);
  machine->mappings[address] = {size, page.device, handle};
  page.address = address;
  page.holders++;
  return kOk;
}

DRIVER cuMemUnmap(CUdeviceptr address, size_t size) {
  Driver machine;
  auto found = covering(machine, address, size);
  if (found.empty() || found.front().first != address) return kInvalid;
  if (found.back().first + found.back().second->size != address + size) return kInvalid;
  for (auto [start, mapping] : found) {
    Physical& page = machine->physical.at(mapping->handle);
    machine->entry("%s,%lu,%lu,,\n", page.address == start ? "decommit" : "unmap", start,
                   page.size);
    if (page.address == start) page.address = 0;
    let_go(machine, mapping->handle);
    machine->mappings.erase(start);
  }
  return kOk;
}

DRIVER cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
                      size_t count) {
  Driver machine;
  auto found = covering(machine, address, size);
  for (auto [_, mapping] : found) {
    for (size_t at = 0; at < count; at++) mapping->readers.insert(access[at].location.id);
  }
  return found.empty() ? kInvalid : kOk;
}

DRIVER cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  if (!size) return give(pointer, nullptr);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*pointer == MAP_FAILED) return kFull;
  Locked()->pinned[uint64_t(*pointer)] = size;
  return kOk;
}

DRIVER cuMemFreeHost(void* pointer) {
  if (!pointer) return kOk;
  auto block = Locked()->pinned.extract(uint64_t(pointer));
  return block && !munmap(pointer, block.mapped()) ? kOk : kInvalid;
}

DRIVER cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  return give(address, pointer);
}

RUNTIME cudaMemGetInfo(size_t* free, size_t* total) { return cuMemGetInfo(free, total); }
RUNTIME cudaMalloc(CUdeviceptr* address, size_t size) { return allocate(Locked(), address, size); }
RUNTIME cudaFree(CUdeviceptr address) { return cuMemFree(address); }
RUNTIME cudaMallocAsync() { return kUnsupported; }
RUNTIME cudaMallocManaged() { return kUnsupported; }
RUNTIME cudaIpcGetMemHandle() { return kUnsupported; }
RUNTIME cudaHostAlloc(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }
RUNTIME cudaMallocHost(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }
RUNTIME cudaFreeHost(void* pointer) { return cuMemFreeHost(pointer); }

RUNTIME cudaMemsetAsync(CUdeviceptr address, int, size_t size, CUstream stream) {
  touch(stream, address, size);
  return enqueue(stream);
}
RUNTIME cudaMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, int, CUstream stream) {
  touch(stream, to, size), touch(stream, from, size);
  if (!is_on_device(to) && is_on_device(from) && size <= kLargestRead) memset((void*)to, 0, size);
  return enqueue(stream);
}
RUNTIME cudaMemcpyPeerAsync(void*, int, const void*, int, size_t, CUstream on) {
  return enqueue(on);
}
RUNTIME cudaMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size, int kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return synchronize_stream(nullptr);
}

RUNTIME cudaPointerGetAttributes(cudaPointerAttributes* found, void* pointer) {
  Locked machine;
  *found = {};
  auto after = machine->pinned.upper_bound(uint64_t(pointer));
  if (auto mapped = covering(machine, uint64_t(pointer), 1); !mapped.empty()) {
    found->type = cudaMemoryTypeDevice;
    found->device = mapped[0].second->device;
    found->devicePointer = pointer;
  } else if (after != machine->pinned.begin() &&
             (--after, uint64_t(pointer) - after->first < after->second)) {
    found->type = cudaMemoryTypeHost;
    found->devicePointer = found->hostPointer = pointer;
  }
  return kOk;
}
