// A set of addresses, as runs that neither overlap nor touch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>
#include <vector>

namespace fencepool {

// From its first address to the one after its last.
using Range = std::pair<size_t, size_t>;

class Ranges {
  std::map<size_t, size_t> ends;  // By start.
  size_t total = 0;

  // The first run that ends after `at`.
  auto from(size_t at) const {
    auto next = ends.upper_bound(at);
    return next != ends.begin() && std::prev(next)->second > at ? std::prev(next) : next;
  }

 public:
  const std::map<size_t, size_t>& runs() const { return ends; }
  size_t bytes() const { return total; }

  // Returns the parts that were not there.
  std::vector<Range> add(Range range) {
    auto [start, end] = range;
    std::vector<Range> added;
    auto run = from(start);
    if (run != ends.end() && run->first <= start && end <= run->second) return added;
    size_t covered = start;
    for (run = from(start - (start > 0)); run != ends.end() && run->first <= range.second;) {
      if (run->first > covered) added.emplace_back(covered, run->first);
      covered = std::max(covered, run->second);
      start = std::min(start, run->first), end = std::max(end, run->second);
      run = ends.erase(run);
    }
    if (covered < range.second) added.emplace_back(covered, range.second);
    ends[start] = end;
    for (Range part : added) total += part.second - part.first;
    return added;
  }

  // Returns the parts that were there.
  std::vector<Range> remove(Range range) {
    std::vector<Range> removed;
    for (auto run = from(range.first); run != ends.end() && run->first < range.second;) {
      auto [start, end] = *run;
      run = ends.erase(run);
      if (start < range.first) ends[start] = range.first;
      if (end > range.second) ends[range.second] = end;
      removed.emplace_back(std::max(start, range.first), std::min(end, range.second));
      total -= removed.back().second - removed.back().first;
    }
    return removed;
  }
};

}  // namespace fencepool
