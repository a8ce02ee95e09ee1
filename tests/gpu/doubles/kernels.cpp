// The double cannot run PTX, so each kernel that the project launches has a twin of the same name.
#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include "device.hpp"

namespace device {
namespace {

template <typename T>
T parameter(void** parameters, int index) {
  return *static_cast<T*>(parameters[index]);
}

template <typename T>
Range array(const T* first, size_t count) {
  return {reinterpret_cast<uintptr_t>(first), count * sizeof(T)};
}

// `stamp` and `check` of tests/gpu/src/race.ptx.
Work stamp_or_check(void** parameters, uint32_t* errors) {
  auto* words = parameter<uint32_t*>(parameters, 0);
  auto count = parameter<uint32_t>(parameters, 1);
  auto value = parameter<uint32_t>(parameters, 2);
  auto delay = std::chrono::nanoseconds(parameter<uint32_t>(parameters, 3));
  Work work;
  work.touches = {array(words, count), array(errors, errors ? 1 : 0)};
  work.run = [=](int) {
    std::this_thread::sleep_for(delay);
    if (!errors) return (void)std::fill_n(words, count, value);
    __atomic_fetch_add(errors, count - std::count(words, words + count, value), __ATOMIC_RELAXED);
  };
  return work;
}

Work stamp(void** parameters, size_t) { return stamp_or_check(parameters, nullptr); }

Work check(void** parameters, size_t) {
  return stamp_or_check(parameters, parameter<uint32_t*>(parameters, 4));
}

// `axpy` of examples/cudarc/axpy.ptx.
Work axpy(void** parameters, size_t threads) {
  auto* y = parameter<float*>(parameters, 0);
  auto* x = parameter<const float*>(parameters, 1);
  auto a = parameter<float>(parameters, 2);
  size_t count = std::min<size_t>(threads, parameter<uint32_t>(parameters, 3));
  Work work;
  work.touches = {array(y, count), array(x, count)};
  work.run = [=](int) {
    for (size_t at = 0; at < count; at++) y[at] += a * x[at];
  };
  return work;
}

// The kernels of examples/server/src/kernels.ptx. What a row points to is known only when they run, so
// it is not among their touches: a page that is not mapped by then faults.
struct Row {
  uint32_t* cache;
  const uint32_t* adapter;
  uint32_t position, token;
};
constexpr size_t kLanes = 64, kEntry = 32 << 10, kStride = kEntry / kLanes, kVocabulary = 1 << 14;

// Calls `body` for each thread whose row is not padding, with that row and its own number.
template <typename Body>
Work over_rows(void** parameters, size_t threads, Range other, Body body) {
  auto* rows = parameter<const Row*>(parameters, 0);
  Work work;
  work.touches = {array(rows, threads / kLanes), other};
  work.run = [=](int) {
    for (size_t thread = 0; thread < threads; thread++) {
      if (rows[thread / kLanes].cache) body(rows[thread / kLanes], thread);
    }
  };
  return work;
}

Work append(void** parameters, size_t threads) {
  auto* weights = parameter<const uint32_t*>(parameters, 1);
  auto body = [=](const Row& row, size_t thread) {
    size_t lane = thread % kLanes;
    uint32_t value = weights[row.token * kLanes + lane] * (2 * row.position + 1);
    row.cache[row.position * kEntry + lane * kStride] = value;
  };
  return over_rows(parameters, threads, array(weights, kVocabulary * kLanes), body);
}

Work attend(void** parameters, size_t threads) {
  auto* hidden = parameter<uint32_t*>(parameters, 1);
  auto body = [=](const Row& row, size_t thread) {
    size_t lane = thread % kLanes;
    uint32_t state = row.adapter[lane];
    for (size_t at = 0; at <= row.position; at++) {
      state = state * 31 + row.cache[at * kEntry + lane * kStride];
    }
    hidden[thread] = state;
  };
  return over_rows(parameters, threads, array(hidden, threads), body);
}

Work sample(void** parameters, size_t threads) {
  auto* hidden = parameter<const uint32_t*>(parameters, 0);
  auto* tokens = parameter<uint32_t*>(parameters, 1);
  Work work;
  work.touches = {array(hidden, threads * kLanes), array(tokens, threads)};
  work.run = [=](int) {
    for (size_t row = 0; row < threads; row++) {
      tokens[row] = std::accumulate(hidden + row * kLanes, hidden + (row + 1) * kLanes, 0u) >> 18;
    }
  };
  return work;
}

}  // namespace

Kernel kernel_named(const std::string& name) {
  const std::map<std::string, Kernel> twins = {
      {"stamp", stamp},   {"check", check},   {"axpy", axpy},
      {"append", append}, {"attend", attend}, {"sample", sample},
  };
  auto twin = twins.find(name);
  return twin == twins.end() ? nullptr : twin->second;
}

}  // namespace device
