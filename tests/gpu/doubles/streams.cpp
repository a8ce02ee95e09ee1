// Streams that run on threads of their own, events, and graph capture.
#include <unistd.h>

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

// It takes no more work, and its thread ends once it has run what it has.
void retire(Stream& stream) {
  stream.destroyed = true;
  stream.changed.notify_all();
}

// A thread's default streams, which go when it does.
thread_local struct PerThread {
  std::shared_ptr<Stream> streams[kDevices];
  pid_t process = getpid();
  ~PerThread() {
    if (getpid() != process) return;
    std::lock_guard guard(state().lock);
    for (auto& stream : streams) {
      if (stream) retire(*stream);
    }
  }
} per_thread;

void submit(Stream& stream, Work work) {
  work.number = state().next_id++;
  stream.queue.push_back(std::move(work));
  stream.submitted++;
  stream.changed.notify_all();
}

// The legacy stream and the blocking ones each wait for what the other kind has so far.
void follow_implicitly(Stream& stream) {
  Stream* legacy = state().legacy[stream.device].get();
  for (auto& other : state().running) {
    bool is_paired = &stream == legacy ? other->blocking : stream.blocking && other.get() == legacy;
    if (!is_paired || other->device != stream.device || other->queue.empty()) continue;
    Work work;
    work.after = {other, other->submitted};
    submit(stream, work);
  }
}

// Returns its place in the graph.
size_t add_node(Stream& stream, Work work) {
  if (stream.capture->invalidated) refuse(kCaptureInvalidated);
  work.branch = stream.branch;
  stream.capture->graph.push_back(std::move(work));
  return stream.capture->graph.size() - 1;
}

void join_capture(Stream& stream, std::shared_ptr<Capture> capture) {
  stream.branch = capture->branches.size();
  capture->branches.push_back(&stream);
  stream.capture = std::move(capture);
}

// Whether the first branch ends after all the work of the others.
bool is_joined(const Graph& graph, size_t branches) {
  std::vector<bool> followed(graph.size()), reached(branches);
  reached[0] = true;
  for (size_t at = graph.size(); at-- > 0;) {
    const Work& work = graph[at];
    if (followed[at]) reached[work.branch] = true;
    if (!reached[work.branch] && (work.run || work.word)) return false;
    if (reached[work.branch] && work.follows) followed[*work.follows] = true;
  }
  return true;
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
  if (stream.capture) stream.capture->invalidated = true;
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
  if (event.capture) event.capture->invalidated = true;
  call.require(!event.capture, "the event was recorded in a capture");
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
  if (number(handle) == kPerThread) {
    auto& own = per_thread.streams[call.device];
    if (!own) own = start(call.device, true);
    return own;
  }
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
  retire(*stream);
}

void enqueue(Call& call, const void* handle, Work work) {
  auto stream = target(call, handle);
  require_reach(call, work, stream->device);
  if (work.kind == Work::kCallback) outside_capture(call, *stream, "it cannot be captured");
  if (stream->capture) return (void)add_node(*stream, std::move(work));
  follow_implicitly(*stream);
  submit(*stream, std::move(work));
}

void await(Call& call, Point point) {
  while (!point.reached()) point.stream->changed.wait(call.lock);
  call.on(point.stream ? point.stream->device : call.device);
}

void synchronize_stream(Call& call, const void* handle) {
  auto stream = stream_of(call, handle);
  outside_capture(call, *stream, "the stream is capturing");
  follow_implicitly(*stream);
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
  if (!stream->capture) follow_implicitly(*stream);
  else if (!stream->capture->invalidated) event.node = add_node(*stream, {});
  event.point = {stream, stream->submitted};
  event.capture = stream->capture;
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
  Work work;
  if (event.capture && !event.capture->branches.empty()) {
    if (!stream->capture && number(stream_handle) > kLegacy) join_capture(*stream, event.capture);
    work.follows = event.node;
    if (stream->capture == event.capture) return (void)add_node(*stream, work);
  }
  if (event.point.stream) outside_capture(call, *stream, "the wait crosses a capture's boundary");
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
  join_capture(*stream, std::make_shared<Capture>());
  stream->capture->id = state().next_id++;
  stream->capture->mode = mode;
  stream->capture->capturer = &this_thread;
}

void* end_capture(Call& call, const void* handle) {
  auto stream = target(call, handle);
  auto capture = stream->capture;
  call.require(capture != nullptr, "the stream is not capturing");
  call.require(stream->branch == 0, "another stream began the capture");
  call.require(capture->mode == kRelaxed || capture->capturer == &this_thread,
               "another thread began the capture");
  auto branches = std::exchange(capture->branches, {});
  for (Stream* branch : branches) branch->capture = nullptr;
  Graph graph = std::exchange(capture->graph, {});
  for (Work& holder : std::exchange(capture->retained, {})) graph.push_back(std::move(holder));
  if (capture->invalidated) refuse(kCaptureInvalidated);
  if (!is_joined(graph, branches.size())) refuse(kCaptureUnjoined);
  return keep(std::move(graph));
}

int capture_status(Call& call, const void* handle) {
  if (number(handle) <= kPerThread) call.require(call.device >= 0, "no context is current");
  auto stream = stream_of(call, handle);
  call.on(stream->device);
  if (legacy_is_blocked(*stream)) refuse(kCaptureImplicit);
  return !stream->capture ? 0 : stream->capture->invalidated ? 2 : 1;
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
    return stream->capture->retained.push_back(holder);
  }
  call.require(false, "the graph is not being captured");
}

void* instantiate(Call& call, const void* graph) { return keep(graph_of(call, graph)); }

void destroy_graph(Call& call, const void* graph) {
  graph_of(call, graph);
  state().graphs.erase(number(graph));
}

// Each fork runs on a stream of its own, so only the graph's edges order it.
void launch_graph(Call& call, const void* graph, const void* handle) {
  auto stream = target(call, handle);
  outside_capture(call, *stream, "the stream is capturing");
  for (const Work& work : graph_of(call, graph)) require_reach(call, work, stream->device);
  follow_implicitly(*stream);
  std::vector<std::shared_ptr<Stream>> branches = {stream};
  std::vector<Point> ends;
  for (Work work : graph_of(call, graph)) {
    if (work.branch == branches.size()) branches.push_back(start(stream->device, false));
    auto branch = branches[work.branch];
    if (work.follows) work.after = ends[*work.follows];
    submit(*branch, std::move(work));
    ends.push_back({branch, branch->submitted});
  }
  for (size_t fork = 1; fork < branches.size(); fork++) retire(*branches[fork]);
}

}  // namespace device
