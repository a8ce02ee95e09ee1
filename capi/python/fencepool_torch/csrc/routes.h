// Which allocations go to a private pool, and whether a graph is being captured.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "plugin.h"

namespace fencepool {

using Filter = std::function<bool(cudaStream_t)>;

class Routes {
  // PyTorch's allocator owns each filter, so a route ends exactly when it does there.
  struct Route {
    c10::DeviceIndex device;
    std::weak_ptr<Filter> filter;
  };
  struct Capture {
    cudaStream_t stream;
    std::thread::id thread;
    std::weak_ptr<Filter> filter;
  };

  std::mutex mutex;
  std::vector<Route> routes;
  std::vector<Capture> captures;
  std::atomic<bool> any{false};

  static bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (stream && cudaStreamIsCapturing(stream, &status) != cudaSuccess) cudaGetLastError();
    return status != cudaStreamCaptureStatusNone;
  }

  // The stream is asked, because a capture that fails may never end its route, and one with
  // conditional nodes ends its route on the way. Another thread's capture may be about to begin.
  void sweep_locked() {
    std::erase_if(captures, [&](const Capture& capture) {
      bool has_begun = capture.filter.expired() || capture.thread == std::this_thread::get_id();
      if (!has_begun || is_capturing(capture.stream)) return false;
      std::erase_if(routes,
                    [&](Route& route) { return route.filter.lock() == capture.filter.lock(); });
      report(fencepool_plugin_end_capture());
      return true;
    });
    std::erase_if(routes, [](Route& route) { return route.filter.expired(); });
    any = !routes.empty() || !captures.empty();
  }

 public:
  // Returns the filter to give to PyTorch's allocator.
  Filter begin(c10::DeviceIndex device, Filter filter) {
    auto shared = std::make_shared<Filter>(std::move(filter));
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
    std::lock_guard guard(mutex);
    // A graph opens its route just before it captures the current stream, so its filter does not
    // accept that yet. Any other route is for the thread or the stream that opens it.
    if (is_capturing(stream) ? captures.empty() : !(*shared)(stream)) {
      check(fencepool_plugin_begin_capture());
      captures.push_back({stream, std::this_thread::get_id(), shared});
    }
    routes.push_back({device, shared});
    any = true;
    return [shared](cudaStream_t asked) { return (*shared)(asked); };
  }

  void sweep() {
    if (!any) return;
    std::lock_guard guard(mutex);
    sweep_locked();
  }

  bool takes(c10::DeviceIndex device, cudaStream_t stream) {
    if (!any) return false;
    std::lock_guard guard(mutex);
    sweep_locked();
    return std::ranges::any_of(routes, [&](const Route& route) {
      auto filter = route.filter.lock();
      return route.device == device && filter && (*filter)(stream);
    });
  }

  bool has_capture() {
    std::lock_guard guard(mutex);
    return !captures.empty();
  }

  bool is_empty() const { return !any; }
};

}  // namespace fencepool
