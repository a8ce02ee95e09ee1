// The accounts that PyTorch's statistics, history and snapshots are made from.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <mutex>
#include <optional>

#include "history.h"
#include "plugin.h"
#include "ranges.h"

namespace fencepool {

using c10::DeviceIndex;

constexpr size_t kAlignment = 512, kPage = 2 << 20;
// PyTorch's statistics count allocations up to this size as those of its small pool.
constexpr size_t kSmall = 1 << 20;

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

struct Block {
  DeviceIndex device;
  size_t requested;
  cudaStream_t stream;
  Context context;

  size_t size() const { return round_up(requested, kAlignment); }
  Range pages(size_t address) const {
    return {address / kPage * kPage, round_up(address + size(), kPage)};
  }
};

// Who did something: a stack, and what the thread has said of itself.
struct Origin {
  Context context;
  std::string compiling, metadata;
};

// Its lock is the last to be taken, and nothing under it takes Python's.
class Ledger {
  struct Account {
    DeviceStats stats;
    // The pages that tensors have lain in. The pool does not say which pages it gives back or
    // moves, so `fit` takes idle ones out until the count agrees.
    Ranges pages;
    // Bytes in the pool, in the segments that it has lent, and in all of PyTorch's own segments.
    size_t committed = 0, lent = 0, in_segments = 0;
  };

  std::mutex mutex;
  std::vector<Account> accounts;
  ska::flat_hash_map<size_t, Block> blocks;
  History history;

  static void move(StatArray& stat, bool small, int64_t by) {
    for (StatType type :
         {StatType::AGGREGATE, small ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
      Stat& one = stat[size_t(type)];
      by < 0 ? one.decrease(-by) : one.increase(by);
    }
  }

  static void count(DeviceStats& stats, size_t requested, int sign) {
    int64_t size = round_up(requested, kAlignment);
    bool small = size_t(size) <= kSmall;
    move(stats.allocation, small, sign);
    move(stats.active, small, sign);
    move(stats.allocated_bytes, small, sign * size);
    move(stats.active_bytes, small, sign * size);
    move(stats.requested_bytes, small, sign * int64_t(requested));
  }

  static void set_reserved(Account& account) {
    DeviceStats& stats = account.stats;
    int64_t reserved = account.committed - account.lent + account.in_segments;
    int64_t change = reserved - stats.reserved_bytes[0].current;
    if (change) move(stats.reserved_bytes, false, change);
  }

  static void set_committed(Account& account, size_t committed) {
    if (committed == account.committed) return;
    (committed > account.committed ? account.stats.num_device_alloc
                                   : account.stats.num_device_free)++;
    account.committed = committed;
    set_reserved(account);
  }

  void note(TraceEntry::Action action, DeviceIndex device, size_t address, size_t size,
            cudaStream_t stream, const Origin& origin) {
    if (!history.is_wanted()) return;
    history.add({action,
                 device,
                 address,
                 size,
                 stream,
                 {0, 0},
                 c10::getApproximateTime(),
                 origin.context,
                 origin.compiling,
                 origin.metadata});
  }

  // Pages belong to no stream. The viewer joins neighbours only if they name the same one.
  void note(TraceEntry::Action action, DeviceIndex device, const std::vector<Range>& runs,
            const Origin& origin) {
    if (runs.empty()) return;
    for (auto [start, end] : runs) note(action, device, start, end - start, nullptr, origin);
    Account& account = accounts[device];
    move(account.stats.segment, false,
         account.pages.runs().size() - account.stats.segment[0].current);
  }

  void fit(DeviceIndex device, const Origin& origin) {
    Account& account = accounts[device];
    if (account.pages.bytes() + account.lent <= account.committed) return;
    size_t excess = round_up(account.pages.bytes() + account.lent - account.committed, kPage);
    Ranges idle = account.pages;
    for (auto& [address, block] : blocks) {
      if (block.device == device) idle.remove(block.pages(address));
    }
    for (auto [start, end] : idle.runs()) {
      size_t size = std::min(excess, end - start);
      if (!size) break;
      note(TraceEntry::SEGMENT_UNMAP, device, account.pages.remove({start, start + size}), origin);
      excess -= size;
    }
  }

  void tell_profiler(size_t address, int64_t change, DeviceIndex device) {
    const DeviceStats& stats = accounts[device].stats;
    c10::reportMemoryUsageToProfiler(reinterpret_cast<void*>(address), change,
                                     stats.allocated_bytes[0].current,
                                     stats.reserved_bytes[0].current, {c10::kCUDA, device});
  }

 public:
  const History& log() const { return history; }

  template <class Change>
  void with_history(Change change) {
    std::lock_guard guard(mutex);
    change(history);
  }

  void open(size_t devices) {
    std::lock_guard guard(mutex);
    accounts.resize(std::max(accounts.size(), devices));
  }

  void allocated(fencepool_grant grant, Block block, const Origin& origin) {
    std::lock_guard guard(mutex);
    DeviceIndex device = block.device;
    Account& account = accounts.at(device);
    set_committed(account, grant.committed);
    count(account.stats, block.requested, 1);
    note(TraceEntry::SEGMENT_MAP, device, account.pages.add(block.pages(grant.address)), origin);
    const Block& kept = blocks[grant.address] = std::move(block);
    if (history.is_enabled()) fit(device, origin);
    note(TraceEntry::ALLOC, device, grant.address, kept.requested, kept.stream, origin);
    tell_profiler(grant.address, kept.size(), device);
  }

  // False if the block is not the pool's.
  bool freed(size_t address, const Origin& origin) {
    std::lock_guard guard(mutex);
    auto found = blocks.find(address);
    if (found == blocks.end()) return false;
    Block block = std::move(found->second);
    blocks.erase(found);
    count(accounts[block.device].stats, block.requested, -1);
    if (history.is_wanted()) {
      Origin known = origin;
      if (!known.context) known.context = block.context;
      for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
        note(action, block.device, address, block.requested, block.stream, known);
      }
    }
    tell_profiler(address, -int64_t(block.size()), block.device);
    return true;
  }

  std::optional<Block> find(const void* pointer) {
    std::lock_guard guard(mutex);
    auto found = blocks.find(size_t(pointer));
    return found == blocks.end() ? std::nullopt : std::optional(found->second);
  }

  // The pool lent a segment to one of PyTorch's private pools, or has it back. Until the private
  // pool reports its side of that, the reserved bytes stay as they are.
  void lent(DeviceIndex device, fencepool_grant grant, size_t size) {
    std::lock_guard guard(mutex);
    Account& account = accounts.at(device);
    set_committed(account, grant.committed);
    account.lent += size;
    Range range{grant.address, grant.address + size};
    note(TraceEntry::SEGMENT_UNMAP, device, account.pages.remove(range), {});
  }
  void returned(DeviceIndex device, size_t address, size_t size) {
    std::lock_guard guard(mutex);
    accounts.at(device).lent -= size;
    note(TraceEntry::SEGMENT_MAP, device, accounts[device].pages.add({address, address + size}),
         {});
  }

  // Something that happened in a private pool.
  void witnessed(const TraceEntry& entry) {
    std::lock_guard guard(mutex);
    Account& account = accounts.at(entry.device_);
    switch (entry.action_) {
      case TraceEntry::ALLOC: count(account.stats, entry.size_, 1); break;
      case TraceEntry::FREE_REQUESTED: count(account.stats, entry.size_, -1); break;
      case TraceEntry::SEGMENT_ALLOC:
      case TraceEntry::SEGMENT_MAP:
        account.in_segments += entry.size_, set_reserved(account);
        break;
      case TraceEntry::SEGMENT_FREE:
      case TraceEntry::SEGMENT_UNMAP: account.in_segments -= entry.size_; break;
      default: break;
    }
    history.add(entry);
  }

  void record(TraceEntry::Action action, DeviceIndex device, size_t address, size_t size,
              cudaStream_t stream, const Origin& origin) {
    std::lock_guard guard(mutex);
    note(action, device, address, size, stream, origin);
  }

  // Catches up with the pool, and then lets `use` at a device's statistics.
  template <class Use>
  auto with_stats(DeviceIndex device, Use use) {
    size_t committed = fencepool_plugin_committed(device);
    std::lock_guard guard(mutex);
    Account& account = accounts.at(device);
    set_committed(account, committed);
    set_reserved(account);
    if (history.is_enabled() || account.pages.bytes() > 2 * committed) fit(device, {});
    return use(account.stats);
  }

  // Each run of pages is a segment, with its gaps as free blocks.
  void list_segments(DeviceIndex device, std::vector<SegmentInfo>& segments) {
    std::lock_guard guard(mutex);
    fit(device, {});
    std::map<size_t, const Block*> sorted;
    for (auto& [address, block] : blocks) {
      if (block.device == device) sorted[address] = &block;
    }
    auto next = sorted.begin();
    for (auto [start, end] : accounts[device].pages.runs()) {
      SegmentInfo& segment = segments.emplace_back();
      segment.device = device, segment.address = start, segment.total_size = end - start;
      segment.is_large = segment.is_expandable = true;
      size_t at = start;
      for (; next != sorted.end() && next->first < end; ++next) {
        auto [address, block] = *next;
        if (address > at) segment.blocks.emplace_back().size = address - at;
        BlockInfo& info = segment.blocks.emplace_back();
        segment.allocated_size += info.size = block->size();
        segment.requested_size += info.requested_size = block->requested;
        info.allocated = info.active = true;
        info.context_when_allocated = block->context;
        at = address + info.size;
      }
      if (end > at) segment.blocks.emplace_back().size = end - at;
      segment.active_size = segment.allocated_size;
    }
  }

  size_t devices() {
    std::lock_guard guard(mutex);
    return accounts.size();
  }
};

}  // namespace fencepool
