// Allocations, virtual ranges, and the fills and copies that touch them.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "device.hpp"

namespace device {
namespace {

// Allocations start this far into their mapping, so they have no more alignment than is promised.
constexpr size_t kSkew = 256;

// What the calls take for a page of 2 MiB, by vAttention's measurements (arXiv 2405.04437).
constexpr uint64_t kCreateNs = 29'000, kMapNs = 2'000, kSetAccessNs = 38'000;
constexpr uint64_t kUnmapNs = 34'000, kReleaseNs = 23'000;

// Every page is a piece of this file, so that it has the same bytes wherever it is mapped.
int page_file() {
  static int file = [] {
    int made = memfd_create("pages", MFD_CLOEXEC);
    if (made < 0 || ftruncate(made, off_t{1} << 62)) refuse(kOutOfMemory);
    return made;
  }();
  return file;
}

void* pointer(uintptr_t at) { return reinterpret_cast<void*>(at); }

uintptr_t map_anonymous(uintptr_t at, size_t size, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* mapped = mmap(pointer(at), size, protection, flags, -1, 0);
  if (mapped == MAP_FAILED) refuse(kOutOfMemory);
  return reinterpret_cast<uintptr_t>(mapped);
}

void check_room(int device, size_t size) {
  uint64_t capacity = state().settings["capacity"];
  if (size > capacity || state().used[device] > capacity - size) refuse(kOutOfMemory);
}

void charge(int device, size_t size) {
  state().used[device] += size;
  state().peak = std::max(state().peak, state().used[0]);
}

void require_idle(Call& call, Range range) {
  for (auto& stream : state().running) {
    for (Work& work : stream->queue) {
      for (Range touched : work.touches) {
        bool apart = touched.at >= range.at + range.size || range.at >= touched.at + touched.size;
        call.require(apart, "work that has not finished touches the memory");
      }
    }
  }
}

void forget(uintptr_t at) {
  Block block = state().blocks.at(at);
  state().blocks.erase(at);
  if (block.kind == Kind::kDevice) state().used[block.device] -= block.size;
  munmap(pointer(at - kSkew), block.size + kSkew);
}

void drop_reference(uint64_t handle) {
  Physical& physical = state().physical.at(handle);
  if (--physical.references > 0) return;
  state().used[physical.device] -= physical.size;
  fallocate(page_file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, physical.offset, physical.size);
  state().physical.erase(handle);
}

Block& whole_mapping(Call& call, Range range) {
  auto found = state().blocks.find(range.at);
  call.require(found != state().blocks.end() && found->second.kind == Kind::kPage &&
                   found->second.size == range.size,
               "the range is not one whole mapping");
  return found->second;
}

bool any_block_in(Range range) {
  auto next = state().blocks.lower_bound(range.at);
  return block_at(range.at) || (next != state().blocks.end() && next->first - range.at < range.size);
}

}  // namespace

uintptr_t allocate(Call& call, size_t size, Kind kind) {
  call.unsafe_in_capture();
  call.require(size > 0, "a request for no bytes reached the driver");
  if (kind == Kind::kManaged && !state().settings["managed"]) refuse(kNotSupported);
  if (kind == Kind::kDevice) check_room(call.device, size);
  if (size > SIZE_MAX / 2) refuse(kOutOfMemory);
  uintptr_t at = map_anonymous(0, size + kSkew, PROT_READ | PROT_WRITE) + kSkew;
  if (kind == Kind::kDevice) charge(call.device, size);
  state().modelled_ns += kCreateNs;
  state().blocks[at] = Block{size, kind, call.device};
  return at;
}

void release(Call& call, uintptr_t at, bool pinned) {
  call.unsafe_in_capture();
  auto found = state().blocks.find(at);
  call.require(found != state().blocks.end() && found->second.kind != Kind::kPage &&
                   (found->second.kind == Kind::kPinned) == pinned,
               "this call does not free that pointer");
  require_idle(call, {at, found->second.size});
  call.require(!any_stream_waits_for_the_host(), "it may wait, and a stream waits for the host");
  forget(at);
  state().modelled_ns += kReleaseNs;
  if (vendor.frees_wait) synchronize_device(call);
}

void release_in_order(Call& call, uintptr_t at, const void* stream) {
  call.require(state().blocks.count(at), "this call does not free that pointer");
  Work work;
  work.run = [at](int) {
    std::lock_guard guard(state().lock);
    forget(at);
  };
  enqueue(call, stream, work);
}

const Block* block_at(uintptr_t at) {
  auto after = state().blocks.upper_bound(at);
  if (after == state().blocks.begin()) return nullptr;
  --after;
  return at - after->first < after->second.size ? &after->second : nullptr;
}

void require_reach(Call& call, const Work& work, int device) {
  for (Range range : work.touches) {
    for (uintptr_t at = range.at; at - range.at < range.size;) {
      const Block* block = block_at(at);
      bool page = block && block->kind == Kind::kPage;
      call.require(block && (!page || block->readers), "the work touches memory that is not there");
      // Enabling peer access on the context does nothing for pages.
      bool reached = page ? block->readers >> device & 1
                          : block->kind != Kind::kDevice || block->device == device ||
                                work.copies || state().peers[device][block->device];
      call.require(reached, "the work's device cannot reach the memory");
      at = std::prev(state().blocks.upper_bound(at))->first + block->size;
    }
  }
}

void enable_peer(Call& call, int owner) {
  call.require(owner != call.device, "a device is not its own peer");
  if (!state().settings["peers"]) refuse(kPeerUnsupported);
  if (std::exchange(state().peers[call.device][owner], true)) refuse(kPeerAlreadyEnabled);
}

uintptr_t reserve(Call& call, size_t size, size_t alignment) {
  if (!state().settings["pages"] || !state().settings["ranges"]) refuse(kNotSupported);
  call.require(size > 0 && size % kPage == 0, "the size is no multiple of the granularity");
  call.require((alignment & (alignment - 1)) == 0, "the alignment is no power of two");
  if (size > SIZE_MAX / 2) refuse(kOutOfMemory);
  alignment = std::max(alignment, kPage);
  uintptr_t wide = map_anonymous(0, size + 2 * alignment, PROT_NONE);
  uintptr_t at = ((wide + alignment - 1) & ~(alignment - 1)) + (vendor.aligns_ranges ? 0 : 65536);
  if (at > wide) munmap(pointer(wide), at - wide);
  munmap(pointer(at + size), wide + 2 * alignment - at);
  state().reservations[at] = size;
  return at;
}

void unreserve(Call& call, Range range) {
  auto found = state().reservations.find(range.at);
  call.require(found != state().reservations.end() && found->second == range.size,
               "the range is not one whole reservation");
  call.require(!any_block_in(range), "part of the range is still mapped");
  state().reservations.erase(found);
  munmap(pointer(range.at), range.size);
}

uint64_t create_physical(Call& call, size_t size, int device, bool rdma) {
  static uint64_t offset = 0;
  call.unsafe_in_capture();
  call.require(size > 0 && size % kPage == 0, "the size is no multiple of the granularity");
  call.require(device == call.device, "the memory is not for the current device");
  if (rdma && !state().settings["rdma"]) refuse(kNotSupported);
  check_room(device, size);
  charge(device, size);
  state().physical[state().next_id] = Physical{size, device, offset, rdma};
  // No header says that a new page is cleared.
  const uint32_t stale = 0xdeadbeef;
  if (state().settings["stale_pages"] && pwrite(page_file(), &stale, sizeof stale, offset) < 0) {
    refuse(kOutOfMemory);
  }
  offset += size;
  state().modelled_ns += kCreateNs;
  return state().next_id++;
}

void release_physical(Call& call, uint64_t handle) {
  auto found = state().physical.find(handle);
  call.require(found != state().physical.end() && !found->second.released, "no such handle");
  found->second.released = true;
  state().modelled_ns += kReleaseNs;
  drop_reference(handle);
}

void map(Call& call, Range range, uint64_t handle) {
  call.unsafe_in_capture();
  auto null = state().legacy[call.device];
  if (vendor.frees_wait && null) await(call, {null, null->submitted});
  auto found = state().physical.find(handle);
  call.require(found != state().physical.end() && !found->second.released, "no such handle");
  call.require(range.at % kPage == 0 && range.size == found->second.size,
               "the range does not fit the handle and the granularity");
  auto after = state().reservations.upper_bound(range.at);
  call.require(after != state().reservations.begin() &&
                   range.at + range.size <= std::prev(after)->first + std::prev(after)->second,
               "the range is not reserved");
  call.require(!any_block_in(range), "the range is already mapped");
  found->second.references++;
  state().blocks[range.at] = Block{range.size, Kind::kPage, found->second.device, handle};
  state().modelled_ns += kMapNs;
}

// One call may cover any number of whole mappings that lie side by side.
void set_access(Call& call, Range range, unsigned readers) {
  call.unsafe_in_capture();
  call.require(range.size > 0 && range.size % kPage == 0, "the range is not of whole mappings");
  for (uintptr_t at = range.at; at < range.at + range.size;) {
    const Block* found = block_at(at);
    Block& block = whole_mapping(call, {at, found ? found->size : 0});
    if (readers != 1u << block.device && !state().settings["peers"]) refuse(kInvalidDevice);
    if (!block.readers && mmap(pointer(at), block.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                               page_file(), state().physical.at(block.handle).offset) == MAP_FAILED) {
      refuse(kOutOfMemory);
    }
    block.readers |= readers;
    at += block.size;
  }
  state().modelled_ns += kSetAccessNs;
}

void unmap(Call& call, Range range) {
  call.unsafe_in_capture();
  uint64_t handle = whole_mapping(call, range).handle;
  require_idle(call, range);
  call.require(!vendor.frees_wait || !any_stream_waits_for_the_host(),
               "it waits, and a stream waits for the host");
  map_anonymous(range.at, range.size, PROT_NONE);
  state().blocks.erase(range.at);
  drop_reference(handle);
  state().modelled_ns += kUnmapNs;
  if (vendor.frees_wait) synchronize_device(call);
}

void fill(Call& call, const void* stream, uintptr_t at, uint32_t value, size_t width,
          size_t count) {
  if (count == 0) return;
  if (!at) refuse(kInvalidValue);
  call.require(at % width == 0, "the address is not aligned for the fill");
  Work work;
  work.touches = {{at, width * count}};
  work.run = [=](int) {
    if (width == 1) memset(pointer(at), value, count);
    if (width == 4) std::fill_n(static_cast<uint32_t*>(pointer(at)), count, value);
  };
  enqueue(call, stream, work);
}

// Pageable memory is staged: a source is read at once, and a target is written before returning.
void copy(Call& call, const void* stream, uintptr_t to, uintptr_t from, size_t size) {
  if (size == 0) return;
  if (!to || !from) refuse(kInvalidValue);
  Work work;
  work.copies = true;
  std::shared_ptr<std::vector<char>> staged;
  if (block_at(from)) {
    work.touches.push_back({from, size});
  } else {
    auto* bytes = static_cast<const char*>(pointer(from));
    staged = std::make_shared<std::vector<char>>(bytes, bytes + size);
  }
  bool pageable = !block_at(to);
  if (!pageable) work.touches.push_back({to, size});
  work.run = [=](int) { memmove(pointer(to), staged ? staged->data() : pointer(from), size); };
  enqueue(call, stream, work);
  if (pageable) synchronize_stream(call, stream);
}

}  // namespace device
