// The memory history: the latest actions on each device, and who wants to hear of them.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <atomic>
#include <deque>
#include <map>
#include <set>

namespace fencepool {

using namespace c10::CachingDeviceAllocator;
using Context = std::shared_ptr<c10::GatheredContext>;

// The ledger's lock guards it, but for `gather` and `is_wanted`.
class History {
  std::atomic<bool> enabled{false}, tracked{false};
  std::atomic<CreateContextFn> recorder{nullptr};
  std::atomic<RecordContext> when{RecordContext::NEVER};
  size_t most = 1;
  std::set<TraceEntry::Action> skipped;
  std::map<c10::DeviceIndex, std::deque<TraceEntry>> entries;
  std::vector<AllocatorTraceTracker> trackers;
  c10::ApproximateClockToUnixTimeConverter clock;

 public:
  bool is_enabled() const { return enabled; }
  bool is_wanted() const { return enabled || tracked; }

  // The caller's stack, if stacks are kept at this level. It may take Python's lock.
  Context gather(RecordContext level) const {
    CreateContextFn record = recorder;
    return record && when >= level ? record() : nullptr;
  }

  void configure(bool on, CreateContextFn record, size_t most_entries, RecordContext level,
                 bool clear, const std::vector<std::string>& skip) {
    skipped.clear();
    for (const std::string& action : skip) skipped.insert(parseTraceEntryAction(action));
    recorder = on ? record : nullptr;
    when = on ? level : RecordContext::NEVER;
    most = std::max<size_t>(most_entries, 1);
    enabled = on;
    if (clear || !on) entries.clear();
  }

  void track(AllocatorTraceTracker tracker) {
    trackers.push_back(std::move(tracker));
    tracked = true;
  }

  void add(TraceEntry entry) {
    if (when < RecordContext::ALLOC) entry.context_ = nullptr;
    for (const AllocatorTraceTracker& tracker : trackers) tracker(entry);
    if (!enabled || skipped.contains(entry.action_)) return;
    std::deque<TraceEntry>& latest = entries[entry.device_];
    latest.push_back(std::move(entry));
    while (latest.size() > most) latest.pop_front();
  }

  // With times in microseconds since 1970.
  std::vector<TraceEntry> of(c10::DeviceIndex device) {
    std::vector<TraceEntry> all(entries[device].begin(), entries[device].end());
    auto nanoseconds = clock.makeConverter();
    for (TraceEntry& entry : all) entry.time_.t_ = nanoseconds(entry.time_.approx_t_) / 1000;
    return all;
  }
};

}  // namespace fencepool
