// A GPU made of threads and mmap, which cuda.cpp and hip.cpp each dress as their vendor's driver.
//
// It is stricter than a real driver. A call that breaks the driver's contract is a *breach*: it is
// printed, and the process aborts. One lock guards everything; work runs outside it.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace device {

constexpr int kDevices = 2;
constexpr size_t kPage = 2 << 20;

// Both vendors use these numbers, and each front asserts that against its header.
enum Code {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kDeinitialized = 4,
  kInvalidDevice = 101,
  kPeerUnsupported = 217,
  kNotReady = 600,
  kPeerAlreadyEnabled = 704,
  kNotSupported = 801,
  kCaptureInvalidated = 901,
  kCaptureUnjoined = 904,
  kCaptureImplicit = 906,
};
enum Mode { kGlobal = 0, kThreadLocal = 1, kRelaxed = 2 };

// Where the vendors differ. Each front defines it.
struct Vendor {
  const char* name;
  // A free or an unmapping waits for the whole device, a mapping for the null stream, and destroying
  // a stream for that stream.
  bool frees_wait;
  // An event may be recorded again while it is pending.
  bool records_over_pending;
  // Using an event looks at the stream that recorded it, which must exist and not be capturing.
  bool events_need_stream;
  // A reserved range has the alignment that was asked for.
  bool aligns_ranges;
};
extern const Vendor vendor;

struct Range {
  uintptr_t at;
  size_t size;
};
struct Stream;
// The first `count` pieces of work on a stream. With no stream, nothing.
struct Point {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;
  bool reached() const;
};
struct Work {
  enum Kind { kKernel, kHostFunction, kCallback } kind = kKernel;
  // Gets the device's fault. Only a kCallback runs after one.
  std::function<void(int)> run;
  std::vector<Range> touches;
  Point after;
  // It waits until this word is at least `value`.
  const uint64_t* word = nullptr;
  uint64_t value = 0;
  // A test's stall stands for a slow kernel, not for a wait on the host.
  bool stall = false;
  // Its place among all the work of the process.
  uint64_t number = 0;
  // A copy engine reaches the slabs of any device.
  bool copies = false;
  // A user object, which lasts as long as any graph or launch that has this work.
  std::shared_ptr<void> keeps;
  // In a graph: which of the capture's streams got it, and the work of another that it waits for.
  size_t branch = 0;
  std::optional<size_t> follows;
};
using Graph = std::vector<Work>;
struct Capture {
  Graph graph, retained;
  uint64_t id = 0;
  Mode mode = kRelaxed;
  const void* capturer = nullptr;
  bool invalidated = false;
  // The first began it. There are none once it has ended.
  std::vector<Stream*> branches;
};
struct Stream {
  uint64_t id = 0, submitted = 0, finished = 0;
  int device = 0;
  // It picks the hardware queue.
  size_t slot = 0;
  bool blocking = false, destroyed = false;
  std::deque<Work> queue;
  std::condition_variable changed;
  std::shared_ptr<Capture> capture;
  size_t branch = 0;
};
struct Event {
  int device;
  Point point;
  // The capture that it was recorded in, and its place in the graph.
  std::shared_ptr<Capture> capture = nullptr;
  size_t node = 0;
};
enum class Kind { kDevice, kManaged, kPinned, kSignal, kPage };
struct Block {
  size_t size;
  Kind kind;
  int device;
  // Pages only.
  uint64_t handle = 0;
  // A bit for each device that may touch it.
  unsigned readers = 0;
};
struct Physical {
  size_t size;
  int device;
  // Where its bytes are in the file of all pages.
  uint64_t offset;
  bool rdma;
  int references = 1;
  bool released = false;
};
struct Failure {
  std::string call;
  uint64_t skip;
  int code;
};

struct State {
  std::mutex lock;
  std::map<std::string, uint64_t> calls, settings;
  std::vector<Failure> failures;
  std::string breach;
  int fault[kDevices] = {};
  uint64_t next_id = 1, used[kDevices] = {}, peak = 0;
  uint64_t modelled_ns = 0;
  // Whether the first device has enabled access to the second.
  bool peers[kDevices][kDevices] = {};
  // Indexed by handle, lowest free first, so that handles are reused at once.
  std::vector<std::shared_ptr<Stream>> streams;
  std::shared_ptr<Stream> legacy[kDevices];
  // Those with a thread, which a destroyed stream keeps until its work is done.
  std::vector<std::shared_ptr<Stream>> running;
  std::map<uintptr_t, Event> events;
  std::map<uintptr_t, Block> blocks;
  std::map<uintptr_t, size_t> reservations;
  std::map<uint64_t, Physical> physical;
  std::map<uintptr_t, Graph> graphs;
};
State& state();

// One driver call, from which the whole device is locked. Errors leave it as exceptions.
struct Call {
  std::string name;
  std::unique_lock<std::mutex> lock;
  // The current device, once the front has set it with `on`.
  int device = -1;

  void on(int current);
  void require(bool holds, const char* contract);
  // Marks a call that a capture forbids, unless this thread's mode is relaxed.
  void unsafe_in_capture();
};
[[noreturn]] void refuse(int code);
int call(const char* name, const std::function<void(Call&)>& body);
Mode exchange_mode(Mode mode);
extern thread_local bool in_host_function;
extern thread_local char this_thread;

// streams.cpp
std::shared_ptr<Stream> stream_of(Call& call, const void* handle);
void* create_stream(Call& call, bool blocking);
void destroy_stream(Call& call, const void* handle);
void enqueue(Call& call, const void* stream, Work work);
void await(Call& call, Point point);
void synchronize_stream(Call& call, const void* handle);
void synchronize_device(Call& call);
bool any_stream_waits_for_the_host();
void* create_event(Call& call);
void destroy_event(Call& call, const void* handle);
void record(Call& call, const void* event, const void* stream);
void query(Call& call, const void* event);
void synchronize_event(Call& call, const void* event);
void wait(Call& call, const void* stream, const void* event);
void wait_value(Call& call, const void* stream, uintptr_t word, uint64_t value, Kind kind);
void begin_capture(Call& call, const void* stream, Mode mode);
void* end_capture(Call& call, const void* stream);
int capture_status(Call& call, const void* stream);
void retain(Call& call, const void* graph, void (*destroy)(void*), void* data);
void* instantiate(Call& call, const void* graph);
void destroy_graph(Call& call, const void* graph);
void launch_graph(Call& call, const void* graph, const void* stream);

// memory.cpp
uintptr_t allocate(Call& call, size_t size, Kind kind);
void release(Call& call, uintptr_t at, bool pinned);
void release_in_order(Call& call, uintptr_t at, const void* stream);
const Block* block_at(uintptr_t at);
void require_reach(Call& call, const Work& work, int device);
void enable_peer(Call& call, int owner);
uintptr_t reserve(Call& call, size_t size, size_t alignment);
void unreserve(Call& call, Range range);
uint64_t create_physical(Call& call, size_t size, int device, bool rdma);
void release_physical(Call& call, uint64_t handle);
void map(Call& call, Range range, uint64_t handle);
void set_access(Call& call, Range range, unsigned readers);
void unmap(Call& call, Range range);
void fill(Call& call, const void* stream, uintptr_t at, uint32_t value, size_t width, size_t count);
void copy(Call& call, const void* stream, uintptr_t to, uintptr_t from, size_t size);

// kernels.cpp
using Kernel = Work (*)(void** parameters, size_t threads);
Kernel kernel_named(const std::string& name);

}  // namespace device
