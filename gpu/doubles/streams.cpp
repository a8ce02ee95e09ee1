// Streams that run on threads of their own, events, and graph capture.
#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "device.hpp"

namespace device {
namespace {

constexpr uintptr_t kLegacy = 1, kPerThread = 2, kFirstStream = 0x1000, kStride = 16;

uintptr_t number(const void* handle) { return reinterpret_cast<uintptr_t>(handle); }
void* fresh_handle() { return reinterpret_cast<void*>(state().next_id++ * kStride); }

bool word_reached(const Work& work) {
  return !work.word || __atomic_load_n(work.word, __ATOMIC_ACQUIRE) >= work.value;
}

// Streams share a few hardware queues, and a wait on a word holds up all that follows it in one.
bool behind_a_hold(const Stream& stream, const Work& work) {
  uint64_t queues = state().settings["hardware_queues"];
  if (queues == 0) return false;
  return std::any_of(state().running.begin(), state().running.end(), [&](auto& other) {
    if (other->device != stream.device || other->slot % queues != stream.slot % queues) return false;
    if (other->queue.empty()) return false;
    const Work& first = other->queue.front();
    return first.number < work.number && !first.stall && !word_reached(first);
  });
}

void execute(const Work& work, int fault) {
  if (!work.run || (fault && work.kind != Work::kCallback)) return;
  if (work.kind == Work::kKernel) return work.run(fault);
  // A driver may run all host functions on one thread, so one that blocks holds up the rest.
  static std::mutex one_at_a_time;
  std::lock_guard guard(one_at_a_time);
  in_host_function = true;
  work.run(fault);
  in_host_function = false;
}

void serve(std::shared_ptr<Stream> stream) {
  std::unique_lock lock(state().lock);
  const int& fault = state().fault[stream->device];
  for (;;) {
    stream->changed.wait(lock, [&] { return stream->destroyed || !stream->queue.empty(); });
    if (stream->queue.empty()) break;
    // It stays at the front while it runs, so that a free can see what it touches.
    const Work& work = stream->queue.front();
    while (!fault && !work.after.reached()) work.after.stream->changed.wait(lock);
    while (!fault && (!word_reached(work) || behind_a_hold(*stream, work))) {
      stream->changed.wait_for(lock, std::chrono::microseconds(200));
    }
    int seen = fault;
    lock.unlock();
    execute(work, seen);
    lock.lock();
    stream->queue.pop_front();
    stream->finished++;
    stream->changed.notify_all();
  }
  auto& running = state().running;
  running.erase(std::find(running.begin(), running.end(), stream));
}

std::shared_ptr<Stream> start(int device, bool blocking) {
  auto stream = std::make_shared<Stream>();
  stream->id = state().next_id++;
  stream->device = device;
  stream->blocking = blocking;
  state().running.push_back(stream);
  std::thread(serve, stream).detach();
  return stream;
}

bool legacy_is_blocked(const Stream& stream) {
  if (&stream != state().legacy[stream.device].get()) return false;
  auto& all = state().running;
  return std::any_of(all.begin(), all.end(), [&](auto& other) {
    return other->capture && other->blocking && other->device == stream.device;
  });
}

// A stream that work is about to go to.
std::shared_ptr<Stream> target(Call& call, const void* handle) {
  auto stream = stream_of(call, handle);
  call.require(stream->device == call.device, "the stream's device is not current");
  call.require(!legacy_is_blocked(*stream), "the legacy stream is used during a capture");
  return stream;
}

void outside_capture(Call& call, Stream& stream, const char* contract) {
  if (stream.capture) stream.invalidated = true;
  call.require(!stream.capture, contract);
}

Event& event_of(Call& call, const void* handle) {
  auto found = state().events.find(number(handle));
  call.require(found != state().events.end(), "no such event");
  return found->second;
}

// The work that an event stands for, to be queried or waited for outside any capture.
Point recorded(Call& call, const void* handle) {
  Event& event = event_of(call, handle);
  if (!event.point.stream) return {};
  Stream& stream = *event.point.stream;
  if (event.captured && stream.capture) stream.invalidated = true;
  call.require(!event.captured, "the event was recorded in a capture");
  if (vendor.events_need_stream) {
    call.require(!stream.destroyed, "the event's stream has been destroyed");
    outside_capture(call, stream, "the event's stream is capturing");
  }
  return event.point;
}

Graph& graph_of(Call& call, const void* handle) {
  auto found = state().graphs.find(number(handle));
  call.require(found != state().graphs.end(), "no such graph");
  return found->second;
}

void* keep(Graph graph) {
  void* handle = fresh_handle();
  state().graphs[number(handle)] = std::move(graph);
  return handle;
}

}  // namespace

bool Point::reached() const { return !stream || stream->finished >= count; }

std::shared_ptr<Stream> stream_of(Call& call, const void* handle) {
  call.require(number(handle) != kPerThread, "the per-thread stream differs by thread");
  if (number(handle) <= kLegacy) {
    auto& legacy = state().legacy[call.device];
    if (!legacy) legacy = start(call.device, false);
    return legacy;
  }
  size_t slot = (number(handle) - kFirstStream) / kStride;
  call.require(slot < state().streams.size() && state().streams[slot], "no such stream");
  return state().streams[slot];
}

void* create_stream(Call& call, bool blocking) {
  auto& streams = state().streams;
  size_t slot = std::find(streams.begin(), streams.end(), nullptr) - streams.begin();
  if (slot == streams.size()) streams.emplace_back();
  streams[slot] = start(call.device, blocking);
  streams[slot]->slot = slot + 1;
  return reinterpret_cast<void*>(kFirstStream + slot * kStride);
}

void destroy_stream(Call& call, const void* handle) {
  call.require(number(handle) >= kFirstStream, "a default stream cannot be destroyed");
  auto stream = stream_of(call, handle);
  call.require(!stream->capture, "the stream is still capturing");
  if (vendor.frees_wait) {
    call.require(!any_stream_waits_for_the_host(), "it may wait, and a stream waits for the host");
    await(call, {stream, stream->submitted});
  }
  state().streams[(number(handle) - kFirstStream) / kStride] = nullptr;
  stream->destroyed = true;
  stream->changed.notify_all();
}

void enqueue(Call& call, const void* handle, Work work) {
  auto stream = target(call, handle);
  require_reach(call, work, stream->device);
  work.number = state().next_id++;
  if (work.kind == Work::kCallback) outside_capture(call, *stream, "it cannot be captured");
  if (stream->capture) {
    if (stream->invalidated) refuse(kCaptureInvalidated);
    return stream->capture->push_back(std::move(work));
  }
  stream->queue.push_back(std::move(work));
  stream->submitted++;
  stream->changed.notify_all();
}

void await(Call& call, Point point) {
  while (!point.reached()) point.stream->changed.wait(call.lock);
  call.on(point.stream ? point.stream->device : call.device);
}

void synchronize_stream(Call& call, const void* handle) {
  auto stream = stream_of(call, handle);
  outside_capture(call, *stream, "the stream is capturing");
  await(call, {stream, stream->submitted});
}

void synchronize_device(Call& call) {
  std::vector<Point> points;
  for (auto& stream : state().running) {
    if (stream->device == call.device) points.push_back({stream, stream->submitted});
  }
  for (Point& point : points) await(call, point);
}

bool any_stream_waits_for_the_host() {
  for (auto& stream : state().running) {
    for (Work& work : stream->queue) {
      if (!work.stall && !word_reached(work)) return true;
    }
  }
  return false;
}

void* create_event(Call& call) {
  void* handle = fresh_handle();
  state().events[number(handle)] = Event{call.device, {}};
  return handle;
}

void destroy_event(Call& call, const void* handle) {
  event_of(call, handle);
  state().events.erase(number(handle));
}

void record(Call& call, const void* event_handle, const void* stream_handle) {
  auto stream = target(call, stream_handle);
  Event& event = event_of(call, event_handle);
  call.require(event.device == stream->device, "the event belongs to another device");
  call.require(vendor.records_over_pending || event.point.reached(), "the event is still pending");
  event.point = {stream, stream->submitted};
  event.captured = stream->capture != nullptr;
}

void query(Call& call, const void* event) {
  call.unsafe_in_capture();
  call.on(event_of(call, event).device);
  if (!recorded(call, event).reached()) refuse(kNotReady);
}

void synchronize_event(Call& call, const void* event) {
  call.unsafe_in_capture();
  await(call, recorded(call, event));
}

void wait(Call& call, const void* stream_handle, const void* event_handle) {
  auto stream = target(call, stream_handle);
  Event& event = event_of(call, event_handle);
  if (stream->capture && event.captured && event.point.stream == stream) return;
  if (event.point.stream) outside_capture(call, *stream, "the wait crosses a capture's boundary");
  Work work;
  work.after = recorded(call, event_handle);
  enqueue(call, stream_handle, work);
}

void wait_value(Call& call, const void* stream, uintptr_t word, uint64_t value, Kind kind) {
  if (!state().settings["wait_value"]) refuse(kNotSupported);
  const Block* block = block_at(word);
  call.require(block && block->kind == kind && word % 8 == 0, "a stream cannot wait on that word");
  Work work;
  work.word = reinterpret_cast<const uint64_t*>(word);
  work.value = value;
  work.touches = {{word, 8}};
  enqueue(call, stream, work);
}

void begin_capture(Call& call, const void* handle, Mode mode) {
  call.require(number(handle) > kLegacy, "the legacy stream cannot be captured");
  auto stream = target(call, handle);
  call.require(!stream->capture, "the stream is already capturing");
  stream->capture = std::make_unique<Graph>();
  stream->capture_id = state().next_id++;
  stream->mode = mode;
  stream->capturer = &this_thread;
  stream->invalidated = false;
}

void* end_capture(Call& call, const void* handle) {
  auto stream = target(call, handle);
  call.require(stream->capture != nullptr, "the stream is not capturing");
  call.require(stream->mode == kRelaxed || stream->capturer == &this_thread,
               "another thread began the capture");
  auto graph = std::exchange(stream->capture, nullptr);
  for (Work& holder : std::exchange(stream->retained, {})) graph->push_back(std::move(holder));
  if (stream->invalidated) refuse(kCaptureInvalidated);
  return keep(std::move(*graph));
}

int capture_status(Call& call, const void* handle) {
  if (number(handle) <= kLegacy) call.require(call.device >= 0, "no context is current");
  auto stream = stream_of(call, handle);
  call.on(stream->device);
  if (legacy_is_blocked(*stream)) refuse(kCaptureImplicit);
  return !stream->capture ? 0 : stream->invalidated ? 2 : 1;
}

// The destructor runs on a thread of the driver, at some time after the last reference has gone.
void retain(Call& call, const void* graph, void (*destroy)(void*), void* data) {
  Work callback, holder;
  callback.kind = Work::kHostFunction;
  callback.run = [=](int) { destroy(data); };
  for (auto& stream : state().running) {
    if (stream->capture.get() != graph) continue;
    holder.keeps.reset(data, [=](void*) { std::thread(execute, callback, 0).detach(); });
    // Last in line, so that a launch keeps it until all its work has run.
    return stream->retained.push_back(holder);
  }
  call.require(false, "the graph is not being captured");
}

void* instantiate(Call& call, const void* graph) { return keep(graph_of(call, graph)); }

void destroy_graph(Call& call, const void* graph) {
  graph_of(call, graph);
  state().graphs.erase(number(graph));
}

void launch_graph(Call& call, const void* graph, const void* stream) {
  for (const Work& work : graph_of(call, graph)) enqueue(call, stream, work);
}

}  // namespace device
