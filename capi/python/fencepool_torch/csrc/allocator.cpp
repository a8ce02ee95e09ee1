// fencepool behind PyTorch's allocator interface. It is compiled against the PyTorch that loads it.
//
// Tensors come from the pool. Graphs and `MemPool`s stay with PyTorch's own allocator, which knows
// their rules, and that takes their segments from the pool. So one budget covers everything.
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "forwarding.h"
#include "hooks.h"
#include "ledger.h"
#include "routes.h"

namespace fencepool {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::MempoolId_t;
using caching::CUDAAllocator;

constexpr MempoolId_t kNoPool{0, 0};
// Far above any device, and far enough below 2^64 to be rounded up.
constexpr size_t kLargest = size_t{1} << 60;

// Never destroyed, since tensors are freed as the process ends.
Hooks& hooks = *new Hooks;
Ledger& ledger = *new Ledger;
Routes& routes = *new Routes;
thread_local std::vector<std::string> compiling;

void release(void* pointer);

// A failure is a null pointer, on which PyTorch frees what it can and then raises its own error.
void* lend_segment(size_t size, int device, cudaStream_t) {
  fencepool_grant grant;
  fencepool_status status = fencepool_plugin_alloc_segment(size, device, &grant);
  if (is_shortage(status)) return nullptr;
  check(status);
  ledger.lent(device, grant, size);
  return reinterpret_cast<void*>(grant.address);
}

void take_segment_back(void* pointer, size_t size, int device, cudaStream_t) {
  ledger.returned(device, size_t(pointer), size);
  report(fencepool_plugin_free_segment(pointer, device));
}

std::pair<int64_t, int64_t> allocated_and_reserved(const DeviceStats& stats) {
  return {stats.allocated_bytes[0].current, stats.reserved_bytes[0].current};
}

// A template for the reason given in forwarding.h.
template <class Interface, class Entry = TraceEntry>
class Allocator final : public Forwarding<Interface> {
  using Forwarding<Interface>::native;

  const std::shared_ptr<CUDAAllocator> segments =
      torch::cuda::CUDAPluggableAllocator::createCustomAllocator(lend_segment, take_segment_back);
  std::once_flag opened;
  std::atomic<bool> is_limited[C10_COMPILE_TIME_MAX_GPUS] = {};
  std::atomic<bool> has_recorded_private_block{false};
  std::mutex mutex;
  std::vector<caching::OutOfMemoryObserver> observers;
  std::set<MempoolId_t> spare_pools;

  Origin origin(RecordContext level) {
    if (!ledger.log().is_wanted()) return {};
    std::string compiled = compiling.empty() ? "N/A" : compiling.back();
    return {ledger.log().gather(level), std::move(compiled), native->getUserMetadata()};
  }

  // PyTorch recognises an allocator's storage by its deleter.
  // With caching off, the storage has to keep the deleter that knows that.
  DataPtr as_ours(DataPtr theirs) {
    if (native->isEnabled()) (void)theirs.compare_exchange_deleter(native->raw_deleter(), release);
    return theirs;
  }

  bool goes_native(DeviceIndex device, cudaStream_t stream) {
    // `per_process_memory_fraction` may also be set in the environment.
    if (!is_limited[device]) limit(native->getMemoryFraction(device), device);
    return routes.takes(device, stream) || !native->isEnabled();
  }

  void limit(double fraction, DeviceIndex device) {
    size_t bytes = fraction < 1 ? size_t(fraction * this->getMemoryInfo(device).second) : SIZE_MAX;
    check(fencepool_plugin_set_limit(device, bytes));
    is_limited[device] = true;
  }

  void* from_pool(size_t size, DeviceIndex device, cudaStream_t stream) {
    Origin from = origin(RecordContext::STATE);
    size_t rounded = round_up(std::min(size, kLargest), kAlignment);
    fencepool_grant grant;
    fencepool_status status = fencepool_plugin_alloc(rounded, device, stream, &grant);
    if (is_shortage(status)) {
      std::string cause = fencepool_error_message();
      ledger.with_stats(device, [](DeviceStats& stats) { stats.num_alloc_retries++; });
      if (take_back_segments(device)) {
        status = fencepool_plugin_alloc(rounded, device, stream, &grant);
        if (status != FENCEPOOL_OK) cause = fencepool_error_message();
      }
      if (is_shortage(status)) {
        if (void* borrowed = from_spare_pool(size, device, stream)) return borrowed;
        out_of_memory(size, device, stream, from, cause);
      }
    }
    check(status);
    ledger.allocated(grant, {device, size, stream, from.context}, from);
    hooks.trace_gpu_memory_allocation(c10::kCUDA, grant.address);
    return reinterpret_cast<void*>(grant.address);
  }

  // The last resort: a free block of a `MemPool` that was made with `use_on_oom`.
  void* from_spare_pool(size_t size, DeviceIndex device, cudaStream_t stream) {
    auto has_room = [&](const SegmentInfo& segment) {
      auto fits = [&](const BlockInfo& block) { return !block.active && block.size >= size; };
      return segment.device == device && segment.stream == stream &&
             segment.is_large == (size > kSmall) && std::ranges::any_of(segment.blocks, fits);
    };
    for (MempoolId_t pool : (std::lock_guard(mutex), std::set(spare_pools))) {
      if (std::ranges::none_of(native->snapshot(pool, false).segments, has_room)) continue;
      auto thread = std::this_thread::get_id();
      native->beginAllocateToPool(device, pool,
                                  [=](auto) { return std::this_thread::get_id() == thread; });
      auto end = c10::make_scope_exit([&] {
        native->endAllocateToPool(device, pool);
        native->releasePool(device, pool);
      });
      return native->raw_alloc_with_stream(size, stream);
    }
    return nullptr;
  }

  size_t in_segments(DeviceIndex device) {
    return native->getDeviceStats(device).reserved_bytes[0].current;
  }

  // Those of private pools that have ended. Returns whether there were any.
  bool take_back_segments(DeviceIndex device) {
    size_t before = in_segments(device);
    // A PyTorch that is not told of captures takes every open pool for one, and must not free then.
    constexpr bool knows_captures = requires { native->markCaptureBegin(device); };
    bool may_free = knows_captures ? !routes.has_capture() : routes.is_empty();
    if (before && may_free) native->emptyCache(kNoPool);
    return in_segments(device) < before;
  }

  [[noreturn]] void out_of_memory(size_t size, DeviceIndex device, cudaStream_t stream,
                                  const Origin& from, const std::string& cause) {
    auto [free, total] = this->getMemoryInfo(device);
    size_t most = fencepool_plugin_limit(device);
    auto [allocated, reserved] = ledger.with_stats(device, [](DeviceStats& stats) {
      stats.num_ooms++;
      return allocated_and_reserved(stats);
    });
    ledger.record(TraceEntry::OOM, device, free, size, stream, from);
    c10::reportOutOfMemoryToProfiler(size, allocated, reserved, {c10::kCUDA, device});
    for (auto& observer : (std::lock_guard(mutex), std::vector(observers))) {
      observer(device, size, std::min(most, total), free);
    }
    raise_shortage(size, device, cause);
  }

  // PyTorch's own error would count only what its allocator has, and so leave out the pool.
  template <class Allocate>
  std::invoke_result_t<Allocate> from_native(size_t size, DeviceIndex device,
                                             Allocate allocate) try {
    return allocate();
  } catch (const c10::OutOfMemoryError&) {
    if (!native->isEnabled()) throw;
    raise_shortage(size, device, "the request is for a graph or a memory pool");
  }

  [[noreturn]] void raise_shortage(size_t size, DeviceIndex device, const std::string& cause) {
    auto [free, total] = this->getMemoryInfo(device);
    size_t most = fencepool_plugin_limit(device);
    auto [allocated, reserved] = ledger.with_stats(device, allocated_and_reserved);
    // Libraries that retry with a smaller batch look for the first four words.
    std::string text =
        c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ", int(device),
                 " has a total capacity of ", format_size(total), " of which ", format_size(free),
                 " is free. fencepool holds ", format_size(reserved), ", and tensors have ",
                 format_size(allocated), " of that. ");
    if (size_t lent = in_segments(device)) {
      text += "Graphs and memory pools hold " + format_size(lent) + ". ";
    }
    if (most != SIZE_MAX) text += "The budget is " + format_size(most) + ". ";
    C10_THROW_ERROR(OutOfMemoryError, text + "(" + cause + ")");
  }

  // The interface has no way to ask this.
  bool has_pool(DeviceIndex device, MempoolId_t pool) try {
    native->getPoolUseCount(device, pool);
    return true;
  } catch (const c10::Error&) {
    return false;
  }

  template <class Reset>
  void reset(DeviceIndex device, Reset one) {
    ledger.with_stats(device, [&](DeviceStats& stats) {
      for (StatArray* kind :
           {&stats.allocation, &stats.active, &stats.segment, &stats.active_bytes,
            &stats.allocated_bytes, &stats.reserved_bytes, &stats.requested_bytes}) {
        std::ranges::for_each(*kind, one);
      }
    });
  }

 public:
  explicit Allocator(Interface* native) : Forwarding<Interface>(native) {}

  // What programs were told before this was a full allocator.
  std::string name() { return "pluggable"; }

  void init(int devices) {
    native->init(devices);
    ledger.open(devices);
    std::call_once(opened, [&] {
      native->attachAllocatorTraceTracker([](const TraceEntry& entry) { ledger.witnessed(entry); });
    });
  }

  // Tensors

  DataPtr allocate(size_t size) {
    DeviceIndex device = c10::cuda::current_device();
    void* pointer = nullptr;
    if (size) {
      cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
      if (goes_native(device, stream)) {
        return as_ours(from_native(size, device, [&] { return native->allocate(size); }));
      }
      pointer = from_pool(size, device, stream);
    }
    return {pointer, pointer, release, {c10::kCUDA, device}};
  }

  void* raw_alloc(size_t size) {
    return size ? raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream()) : nullptr;
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) {
    if (!size) return nullptr;
    DeviceIndex device = c10::cuda::current_device();
    if (!goes_native(device, stream)) return from_pool(size, device, stream);
    return from_native(size, device, [&] { return native->raw_alloc_with_stream(size, stream); });
  }

  DataPtr allocateWithAddress(size_t size, void* address) {
    DeviceIndex device = c10::cuda::current_device();
    TORCH_CHECK(routes.takes(device, c10::cuda::getCurrentCUDAStream(device)),
                "fencepool: an address can be chosen only inside torch.cuda.use_mem_pool");
    return as_ours(native->allocateWithAddress(size, address));
  }

  c10::DeleterFnPtr raw_deleter() const { return release; }

  void raw_delete(void* pointer) {
    if (!pointer) return;
    // The ledger goes first, since another thread may get the address as soon as the pool has it.
    if (!ledger.freed(size_t(pointer), origin(RecordContext::ALL)))
      return native->raw_delete(pointer);
    hooks.trace_gpu_memory_deallocation(c10::kCUDA, uintptr_t(pointer));
    report(fencepool_torch_free(pointer));
  }

  void recordStream(const DataPtr& data, c10::cuda::CUDAStream stream) {
    // Storage from elsewhere, such as another process, is not ours to keep.
    if (!data.get() || data.get_deleter() != release) return;
    if (ledger.find(data.get())) {
      return check(
          fencepool_plugin_record_stream(data.get(), stream.device_index(), stream.stream()));
    }
    std::unique_ptr<DataPtr, void (*)(DataPtr*)> lent(
        new DataPtr(data.get(), data.get(), native->raw_deleter(), data.device()),
        [](DataPtr* it) { it->release_context(), delete it; });
    native->recordStream(*lent, stream);
    has_recorded_private_block = true;
  }

  void* getBaseAllocation(void* pointer, size_t* size) {
    std::optional<Block> block = ledger.find(pointer);
    if (!block) return native->getBaseAllocation(pointer, size);
    if (size) *size = block->size();
    return pointer;
  }

  caching::ShareableHandle shareIpcHandle(void*) {
    C10_THROW_ERROR(
        Error,
        "fencepool: a CUDA tensor cannot be sent to another process. Send tensor.cpu(), "
        "or run the process that sends without fencepool: one that has it can receive.");
  }

  // Limits

  void setMemoryFraction(double fraction, DeviceIndex device) {
    native->setMemoryFraction(fraction, device);
    limit(fraction, device);
  }

  void cacheInfo(DeviceIndex device, size_t* largest) {
    uint64_t spare;
    check(fencepool_plugin_spare(device, &spare));
    *largest = std::max<size_t>(*largest, spare);
  }

  void emptyCache(MempoolId_t pool) {
    routes.sweep();
    std::vector<size_t> before;
    for (size_t device = 0; device < ledger.devices(); device++)
      before.push_back(in_segments(device));
    native->emptyCache(pool);
    if (pool == kNoPool) check(fencepool_plugin_empty_cache());
    for (size_t device = 0; device < before.size(); device++) {
      size_t after = in_segments(device), committed = fencepool_plugin_committed(device);
      if (pool != kNoPool && after < before[device]) {
        check(
            fencepool_plugin_trim(device, committed - std::min(committed, before[device] - after)));
      }
      ledger.with_stats(device, [](DeviceStats&) {});
    }
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) {
    native->attachOutOfMemoryObserver(observer);
    std::lock_guard guard(mutex);
    observers.push_back(std::move(observer));
  }

  // Graphs and memory pools

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> own) {
    native->createOrIncrefPool(device, pool, own || has_pool(device, pool) ? own : segments);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Filter filter) {
    // PyTorch 2.11 looks at the events of `record_stream` only in allocations outside any pool, and
    // it now gets none.
    if (routes.is_empty() && has_recorded_private_block.exchange(false))
      native->emptyCache(kNoPool);
    bool is_new = !has_pool(device, pool);
    if (is_new) native->createOrIncrefPool(device, pool, segments);
    native->beginAllocateToPool(device, pool, routes.begin(device, std::move(filter)));
    if (is_new) native->releasePool(device, pool);
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) {
    native->endAllocateToPool(device, pool);
    routes.sweep();
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use) {
    native->setUseOnOOM(device, pool, use);
    std::lock_guard guard(mutex);
    use ? (void)spare_pools.insert(pool) : (void)spare_pools.erase(pool);
  }

  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                  std::shared_ptr<caching::AllocatorState> state) {
    caching::CheckpointDelta delta = native->setCheckpointPoolState(device, std::move(state));
    for (DataPtr& data : delta.dataptrs_allocd) data = as_ours(std::move(data));
    return delta;
  }

  // Peers

  void enablePeerAccess(DeviceIndex device, DeviceIndex accessed) {
    native->enablePeerAccess(device, accessed);
    check(fencepool_plugin_allow_peer(accessed, device));
  }

  // Without peer access, only the call that names both devices can copy between their pages.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool has_peer_access) {
    if (has_peer_access || to_device == from_device) {
      return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  // Statistics and history

  DeviceStats getDeviceStats(DeviceIndex device) {
    DeviceStats all = native->getDeviceStats(device);
    ledger.with_stats(device, [&](const DeviceStats& ours) {
      for (auto kind : {&DeviceStats::allocation, &DeviceStats::active, &DeviceStats::segment,
                        &DeviceStats::active_bytes, &DeviceStats::allocated_bytes,
                        &DeviceStats::reserved_bytes, &DeviceStats::requested_bytes}) {
        all.*kind = ours.*kind;
      }
      all.num_ooms += ours.num_ooms, all.num_alloc_retries += ours.num_alloc_retries;
      all.num_device_alloc = ours.num_device_alloc, all.num_device_free = ours.num_device_free;
    });
    return all;
  }

  void resetPeakStats(DeviceIndex device) {
    native->resetPeakStats(device);
    reset(device, [](Stat& stat) { stat.reset_peak(); });
  }

  void resetAccumulatedStats(DeviceIndex device) {
    native->resetAccumulatedStats(device);
    reset(device, [](Stat& stat) { stat.reset_accumulated(); });
    ledger.with_stats(device, [](DeviceStats& stats) {
      stats.num_ooms = stats.num_alloc_retries = stats.num_device_alloc = stats.num_device_free = 0;
    });
  }

  bool isHistoryEnabled() { return ledger.log().is_enabled(); }

  void recordHistory(bool on, CreateContextFn recorder, size_t most, RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) {
    // The ledger counts by what PyTorch's allocator reports, so that must skip nothing.
    native->recordHistory(on, recorder, most, when, clear, {});
    ledger.with_history(
        [&](History& it) { it.configure(on, recorder, most, when, clear, skipped); });
  }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) {
    ledger.with_history([&](History& history) { history.track(std::move(tracker)); });
  }

  void pushCompileContext(std::string& context) {
    native->pushCompileContext(context);
    compiling.push_back(context);
  }

  void popCompileContext() {
    native->popCompileContext();
    if (!compiling.empty()) compiling.pop_back();
  }

  Context getContextForPointer(const void* pointer) {
    std::optional<Block> block = ledger.find(pointer);
    return block ? block->context : native->getContextForPointer(pointer);
  }

  void annotateMemory(const void* pointer, const std::string& metadata) {
    std::optional<Block> block = ledger.find(pointer);
    if (!block) return native->annotateMemory(pointer, metadata);
    Origin from = origin(RecordContext::ALLOC);
    from.metadata = metadata;
    ledger.record(Entry::ANNOTATE, block->device, size_t(pointer), block->requested, block->stream,
                  from);
  }

  caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_history) {
    // The ledger goes first, since PyTorch's snapshot adds an entry that only later ones show.
    std::vector<SegmentInfo> ours;
    std::vector<std::vector<TraceEntry>> traces;
    for (size_t device = 0; device < ledger.devices(); device++) {
      ledger.with_stats(device, [](DeviceStats&) {});
      if (pool == kNoPool) ledger.list_segments(device, ours);
      if (!with_history) continue;
      ledger.with_history([&](History& history) { traces.push_back(history.of(device)); });
    }
    caching::SnapshotInfo all = native->snapshot(pool, with_history);
    std::ranges::move(ours, std::back_inserter(all.segments));
    if (with_history) all.device_traces = std::move(traces);
    std::ranges::sort(all.segments, {}, [](auto& it) { return std::pair(it.device, it.address); });
    return all;
  }
};

Allocator<CUDAAllocator>* installed;

void release(void* pointer) { installed->raw_delete(pointer); }

}  // namespace
}  // namespace fencepool

extern "C" {

// Before PyTorch first uses a device.
__attribute__((visibility("default"))) void fencepool_shim_install() {
  using namespace fencepool;
  installed = new Allocator<CUDAAllocator>(caching::get());
  caching::allocator = installed;
  // For `torch.accelerator`. The last number is a priority.
  c10::SetAllocator(c10::kCUDA, installed, UINT8_MAX);
  hooks.take_slot();
}

__attribute__((visibility("default"))) void fencepool_shim_take_hooks() {
  fencepool::hooks.take_slot();
}

}  // extern "C"
