// The double cannot run PTX, so each kernel that the project launches has a twin of the same name.
#include <algorithm>
#include <chrono>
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

// `stamp` and `check` of gpu/src/race.ptx.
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

// `axpy` of gpu/examples/axpy.ptx.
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

}  // namespace

Kernel kernel_named(const std::string& name) {
  return name == "stamp" ? stamp : name == "check" ? check : name == "axpy" ? axpy : nullptr;
}

}  // namespace device
