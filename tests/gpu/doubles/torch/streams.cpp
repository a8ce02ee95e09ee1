// Streams, events and captures. A graph is only a handle.
#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "machine.hpp"

namespace stand_in {
namespace {

struct Event {
  uint64_t name;
  Clock clock = {};
  uint64_t capture = 0;
  bool is_in_trace = false;
  // Queries since the machine last got work, and how many of them followed a sleep.
  uint64_t work = 0, polls = 0, naps = 0;
  long switches = 0;
};

thread_local int capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

Event& event_of(CUevent handle) { return *reinterpret_cast<Event*>(handle); }

void join(Clock& into, const Clock& other) {
  into.resize(std::max(into.size(), other.size()));
  for (size_t at = 0; at < other.size(); at++) into[at] = std::max(into[at], other[at]);
}

CUresult break_capture(Locked& machine, uint64_t capture, CUresult status = kCapturing) {
  machine->broken_captures.insert(capture);
  return status;
}

// Whether the caller is waiting by polling, which would never end while work completes late. An
// allocator that merely looks at its events neither sleeps between looks nor spins this long.
bool insists(Locked& machine, Event& event) {
  if (event.work != machine->work) event.work = machine->work, event.polls = event.naps = 0;
  if (++event.polls < 8) return false;
  rusage usage;
  getrusage(RUSAGE_THREAD, &usage);
  event.naps += std::exchange(event.switches, usage.ru_nvcsw) != usage.ru_nvcsw;
  return event.naps > 32 || event.polls > 100000;
}

// As on a GPU, it gets the handle of a destroyed stream if there is one.
CUresult create_stream(CUstream* stream, int priority) {
  Locked machine;
  auto& streams = machine->streams;
  auto old = std::ranges::find_if(streams, [](Stream* it) { return it->handle_is_free; });
  Stream* made = old == streams.end() ? new Stream : std::exchange(*old, new Stream(**old));
  if (old != streams.end()) (*old)->handle_is_free = false;
  *made = {streams.size(), current_device(), priority};
  streams.push_back(made);
  return give(stream, made);
}

CUresult query_stream(Locked& machine, CUstream stream) {
  Stream& on = machine->stream(stream);
  if (on.capture) return break_capture(machine, on.capture);
  return machine->is_complete(on.clock) ? kOk : kNotReady;
}

CUresult query_event(Locked& machine, Event& event) {
  if (event.capture) return break_capture(machine, event.capture, CUDA_ERROR_CAPTURED_EVENT);
  if (machine->is_forbidden()) return kCapturing;
  if (machine->is_complete(event.clock)) return kOk;
  if (!insists(machine, event)) return kNotReady;
  machine->polled_waits++;
  join(machine->host, event.clock);
  return kOk;
}

CUresult call_host(CUstream stream, std::function<void()> function) {
  Locked machine;
  Stream& on = machine->stream(stream);
  if (!on.capture) machine->callbacks.emplace_back(machine->enqueue(on), std::move(function));
  return kOk;
}

int capture_status(Locked& machine, CUstream stream) {
  uint64_t capture = machine->stream(stream).capture;
  return !capture ? 0 : machine->broken_captures.contains(capture) ? 2 : 1;
}

}  // namespace

// 1 and 2 are CUDA's other names for a default stream.
Stream& Machine::stream(CUstream handle) {
  if (uintptr_t(handle) <= 2) return *streams[current_device()];
  Stream& stream = *reinterpret_cast<Stream*>(handle);
  require(!stream.handle_is_free, "the stream has been destroyed");
  return stream;
}

const Clock& Machine::enqueue(Stream& on) {
  work++;
  on.clock.resize(std::max(on.clock.size(), on.index + 1));
  if (!on.capture) on.clock[on.index]++;
  return on.clock;
}

bool Machine::is_complete(const Clock& clock) const {
  for (size_t at = 0; late && at < clock.size(); at++) {
    if (clock[at] > (at < host.size() ? host[at] : 0)) return false;
  }
  return true;
}

bool Machine::is_forbidden() {
  if (strict_captures.empty() || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL) return false;
  broken_captures.insert(strict_captures.begin(), strict_captures.end());
  return true;
}

CUresult enqueue(CUstream stream) {
  Locked machine;
  machine->enqueue(machine->stream(stream));
  return kOk;
}

CUresult synchronize_stream(CUstream stream) {
  Locked machine;
  Stream& on = machine->stream(stream);
  if (on.capture) return break_capture(machine, on.capture);
  join(machine->host, on.clock);
  machine->row("sync,,,%zu\n", on.index);
  return kOk;
}

CUresult synchronize_device() {
  Locked machine;
  for (Stream* each : machine->streams) {
    if (each->device == current_device() && each->capture)
      return break_capture(machine, each->capture);
  }
  for (Stream* each : machine->streams) {
    if (each->device == current_device()) join(machine->host, each->clock);
  }
  machine->row("%s", "sync,,,\n");
  return kOk;
}

}  // namespace stand_in

// The driver

DRIVER cuStreamCreate(CUstream* stream, unsigned) { return create_stream(stream, 0); }
// Its work may still be pending, so it stays.
DRIVER cuStreamDestroy(CUstream stream) {
  return give(&Driver()->stream(stream).handle_is_free, true);
}
DRIVER cuStreamGetId(CUstream stream, unsigned long long* id) {
  return give(id, Driver()->stream(stream).index + 1);
}
DRIVER cuStreamQuery(CUstream stream) {
  Driver machine;
  CUresult status = query_stream(machine, stream);
  if (status != kOk) return status;
  // In the log, the host learns of completion only from events.
  machine->entry("record,,,%zu,idle\n", machine->stream(stream).index);
  machine->entry("%s", "stall,,,,idle\n");
  return kOk;
}
DRIVER cuStreamSynchronize(CUstream stream) { return synchronize_stream(stream); }
DRIVER cuCtxSynchronize() { return synchronize_device(); }

DRIVER cuEventCreate(CUevent* event, unsigned) {
  return give(event, new Event{Locked()->next_handle++});
}
DRIVER cuEventDestroy(CUevent event) {
  delete &event_of(event);
  return kOk;
}

DRIVER cuEventRecord(CUevent handle, CUstream stream) {
  Driver machine;
  Stream& on = machine->stream(stream);
  require(!on.capture, "the pool records an event into a graph");
  event_of(handle).clock = machine->enqueue(on);
  machine->entry("record,,,%zu,%lu\n", on.index, event_of(handle).name);
  return kOk;
}

DRIVER cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned) {
  Driver machine;
  Stream& on = machine->stream(stream);
  require(!on.capture, "the pool makes a captured stream wait");
  join(on.clock, event_of(handle).clock);
  machine->entry("wait,,,%zu,%lu\n", on.index, event_of(handle).name);
  return kOk;
}

DRIVER cuEventQuery(CUevent handle) {
  Driver machine;
  CUresult status = query_event(machine, event_of(handle));
  if (status == kOk) machine->entry("stall,,,,%lu\n", event_of(handle).name);
  return status;
}

DRIVER cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}
DRIVER cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  Driver machine;
  return give(status, capture_status(machine, stream));
}

// The runtime

RUNTIME cudaStreamCreate(CUstream* stream) { return create_stream(stream, 0); }
RUNTIME cudaStreamCreateWithFlags(CUstream* stream, unsigned) { return create_stream(stream, 0); }
RUNTIME cudaStreamCreateWithPriority(CUstream* stream, unsigned, int priority) {
  return create_stream(stream, priority);
}
RUNTIME cudaStreamDestroy(CUstream stream) {
  return give(&Locked()->stream(stream).handle_is_free, true);
}
RUNTIME cudaStreamGetPriority(CUstream stream, int* priority) {
  return give(priority, Locked()->stream(stream).priority);
}
RUNTIME cudaStreamQuery(CUstream stream) {
  Locked machine;
  return query_stream(machine, stream);
}
RUNTIME cudaStreamSynchronize(CUstream stream) { return synchronize_stream(stream); }
RUNTIME cudaDeviceSynchronize() { return synchronize_device(); }
RUNTIME cudaEventCreate(CUevent* event) { return cuEventCreate(event, 0); }
RUNTIME cudaEventCreateWithFlags(CUevent* event, unsigned) { return cuEventCreate(event, 0); }
RUNTIME cudaEventDestroy(CUevent event) { return cuEventDestroy(event); }
RUNTIME cudaEventElapsedTime(float* time, CUevent, CUevent) { return give(time, 1); }

RUNTIME cudaEventRecord(CUevent handle, CUstream stream) {
  Locked machine;
  Event& event = event_of(handle);
  Stream& on = machine->stream(stream);
  event.clock = machine->enqueue(on);
  event.capture = on.capture;
  event.is_in_trace = machine->trace && !on.capture;
  if (event.is_in_trace) machine->row("record,e%lu,,%zu\n", event.name, on.index);
  return kOk;
}
RUNTIME cudaEventRecordWithFlags(CUevent event, CUstream stream, unsigned) {
  return cudaEventRecord(event, stream);
}

RUNTIME cudaStreamWaitEvent(CUstream stream, CUevent handle, unsigned) {
  Locked machine;
  Event& event = event_of(handle);
  Stream& on = machine->stream(stream);
  join(on.clock, event.clock);
  // A stream that waits for a captured event joins that capture, if it is still open.
  auto is_open = [&](Stream* each) { return each->capture == event.capture; };
  if (event.capture && std::ranges::any_of(machine->streams, is_open)) on.capture = event.capture;
  if (event.is_in_trace) machine->row("wait,e%lu,,%zu\n", event.name, on.index);
  return kOk;
}

RUNTIME cudaEventSynchronize(CUevent handle) {
  Locked machine;
  Event& event = event_of(handle);
  if (event.capture) return break_capture(machine, event.capture, CUDA_ERROR_CAPTURED_EVENT);
  join(machine->host, event.clock);
  // In a trace the host waits only for streams, so this goes through one that has no other work.
  if (event.is_in_trace)
    machine->row("wait,e%lu,,host\n", event.name), machine->row("%s", "sync,,,host\n");
  return kOk;
}

RUNTIME cudaEventQuery(CUevent handle) {
  Locked machine;
  return query_event(machine, event_of(handle));
}

RUNTIME cudaLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return call_host(stream, [=] { function(data); });
}
RUNTIME cudaStreamAddCallback(CUstream stream, CUstreamCallback function, void* data, unsigned) {
  return call_host(stream, [=] { function(stream, kOk, data); });
}

RUNTIME cudaThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}

RUNTIME cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  Locked machine;
  Stream& on = machine->stream(stream);
  if (on.capture || uintptr_t(stream) <= 1) return kCapturing;
  on.capture = machine->next_handle++ << 4;
  if (mode == CU_STREAM_CAPTURE_MODE_GLOBAL) machine->strict_captures.insert(on.capture);
  return kOk;
}

RUNTIME cudaStreamEndCapture(CUstream stream, CUgraph* graph) {
  Locked machine;
  uint64_t capture = machine->stream(stream).capture;
  if (!capture) return CUDA_ERROR_ILLEGAL_STATE;
  for (Stream* each : machine->streams) {
    if (each->capture == capture) each->capture = 0;
  }
  machine->strict_captures.erase(capture);
  if (!machine->broken_captures.erase(capture)) return give(graph, capture);
  give(graph, nullptr);
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

RUNTIME cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  Locked machine;
  return give(status, capture_status(machine, stream));
}
RUNTIME cudaStreamGetCaptureInfo(CUstream stream, int* status, uint64_t* id, CUgraph* graph,
                                 void** nodes, void** edges, size_t* count) {
  Locked machine;
  uint64_t capture = machine->stream(stream).capture;
  give(id, capture), give(graph, capture), give(nodes, nullptr), give(edges, nullptr);
  give(count, 0);
  return give(status, capture_status(machine, stream));
}
RUNTIME cudaGraphGetNodes(CUgraph, void** nodes, size_t* count) { return give(count, !nodes); }
RUNTIME cudaGraphInstantiate(CUgraphExec* made) { return give_handle(made); }
RUNTIME cudaGraphInstantiateWithFlags(CUgraphExec* made) { return give_handle(made); }
RUNTIME cudaGraphLaunch(CUgraphExec, CUstream stream) { return enqueue(stream); }

// For tests: whether the stream's later work starts after the event's has ended.
RUNTIME stand_in_follows(CUstream stream, CUevent event) {
  Locked machine;
  Clock ahead = machine->stream(stream).clock, wanted = event_of(event).clock;
  join(ahead, machine->host);
  join(wanted, ahead);
  return ahead.resize(wanted.size()), ahead == wanted;
}
