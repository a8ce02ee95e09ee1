// What every driver call goes through, and the `double_*` functions that tests steer it with.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "device.hpp"

namespace device {

thread_local bool in_host_function = false;
thread_local char this_thread;

namespace {

struct Refusal {
  int code;
};

thread_local Mode thread_mode = kGlobal;
const pid_t loaded_by = getpid();
std::atomic<bool> exiting{false};
struct AtExit {
  ~AtExit() { exiting = true; }
} at_exit;

std::map<std::string, uint64_t> default_settings() {
  const char* connections = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  return {{"capacity", uint64_t{16} << 30},
          {"pages", 1},
          {"ranges", 1},
          {"stale_pages", 0},
          {"peers", 1},
          {"rdma", 1},
          {"hardware_queues", connections ? strtoull(connections, nullptr, 10) : 8},
          {"managed", 1},
          {"wait_value", 1},
          {"tolerate_breaches", 0}};
}

[[noreturn]] void die(const std::string& message) {
  fprintf(stderr, "%s double: %s\n", vendor.name, message.c_str());
  abort();
}

void inject_failure(const std::string& name) {
  auto& failures = state().failures;
  for (auto failure = failures.begin(); failure != failures.end(); ++failure) {
    if (failure->call != name || failure->skip-- > 0) continue;
    int code = failure->code;
    failures.erase(failure);
    refuse(code);
  }
}

}  // namespace

State& state() {
  // Never destroyed: stream threads outlive static destructors.
  static State* state = [] {
    auto* made = new State;
    made->settings = default_settings();
    return made;
  }();
  return *state;
}

void refuse(int code) { throw Refusal{code}; }

Mode exchange_mode(Mode mode) { return std::exchange(thread_mode, mode); }

void Call::on(int current) {
  device = current;
  if (state().fault[device]) refuse(state().fault[device]);
}

void Call::require(bool holds, const char* contract) {
  if (holds) return;
  state().breach = name + ": " + contract;
  if (!state().settings["tolerate_breaches"]) die(state().breach);
  refuse(kInvalidValue);
}

void Call::unsafe_in_capture() {
  if (thread_mode == kRelaxed) return;
  for (auto& stream : state().running) {
    if (!stream->capture || stream->capture->mode == kRelaxed) continue;
    bool own = stream->capture->capturer == &this_thread;
    if (own || (thread_mode == kGlobal && stream->capture->mode == kGlobal)) {
      stream->capture->invalidated = true;
      require(false, "not allowed during a capture, outside relaxed mode");
    }
  }
}

int call(const char* name, const std::function<void(Call&)>& body) {
  // The lock may belong to a thread that the child does not have.
  if (getpid() != loaded_by) die(std::string(name) + ": called in the child of a fork");
  if (exiting) return kDeinitialized;
  Call call{name, std::unique_lock(state().lock)};
  call.name = call.name.substr(0, call.name.find("_v"));
  state().calls[call.name]++;
  state().calls[""]++;
  try {
    call.require(!in_host_function, "called from a host function");
    inject_failure(call.name);
    body(call);
    return kSuccess;
  } catch (Refusal refusal) {
    return refusal.code;
  }
}

}  // namespace device

using namespace device;

#pragma GCC diagnostic ignored "-Wmissing-declarations"
extern "C" {

// How often the named function (without its `_v2`) was called. The empty name counts them all.
uint64_t double_calls(const char* name) {
  std::lock_guard guard(state().lock);
  return state().calls[name];
}

// Lets `skip` calls of the named function pass, and fails the next with `code`.
void double_fail(const char* name, uint64_t skip, int code) {
  std::lock_guard guard(state().lock);
  state().failures.push_back({name, skip, code});
}

// Faults a device, as a kernel would. Its work is dropped, and its calls return `code`.
void double_fault(int device, int code) {
  std::lock_guard guard(state().lock);
  state().fault[device] = code;
  for (auto& stream : state().running) stream->changed.notify_all();
}

void double_set(const char* setting, uint64_t value) {
  std::lock_guard guard(state().lock);
  if (!state().settings.count(setting)) die(std::string("no setting is called ") + setting);
  state().settings[setting] = value;
}

// Undoes `double_fail`, `double_fault` and `double_set`, and restarts the peak.
void double_reset() {
  std::lock_guard guard(state().lock);
  state().failures.clear();
  state().settings = default_settings();
  state().breach.clear();
  state().peak = state().used[0];
  for (int& fault : state().fault) fault = 0;
  for (auto& peers : state().peers) std::fill_n(peers, kDevices, false);
}

uint64_t double_count(const char* name) {
  std::lock_guard guard(state().lock);
  State& s = state();
  std::string what = name;
  uint64_t count = 0;
  if (what == "device_bytes") return s.used[0] + s.used[1];
  if (what == "device_0_bytes") return s.used[0];
  if (what == "peak_bytes") return s.peak;
  if (what == "modelled_ns") return s.modelled_ns;
  if (what == "events") return s.events.size();
  if (what == "reservations") return s.reservations.size();
  if (what == "graphs") return s.graphs.size();
  if (what == "streams") {
    for (auto& stream : s.streams) count += stream != nullptr;
  } else if (what == "host_bytes") {
    for (auto& [at, block] : s.blocks) {
      if (block.kind == Kind::kPinned || block.kind == Kind::kManaged) count += block.size;
    }
  } else {
    die("nothing is counted as " + what);
  }
  return count;
}

// Copies out the last tolerated breach, and forgets it.
void double_take_breach(char* text, size_t size) {
  std::lock_guard guard(state().lock);
  snprintf(text, size, "%s", std::exchange(state().breach, "").c_str());
}

// Enqueues a kernel that runs until `double_resume` is given the result.
uint64_t* double_stall(const void* stream) {
  auto word = std::make_shared<uint64_t>(0);
  // A fault drops the work before the test resumes it, so the word cannot go with the work.
  static auto* words = new std::vector<std::shared_ptr<uint64_t>>;
  int code = call("double_stall", [&](Call& call) {
    state().calls[""]--;
    words->push_back(word);
    call.on(0);
    call.on(stream_of(call, stream)->device);
    Work work;
    work.word = word.get();
    work.value = 1;
    work.stall = true;
    enqueue(call, stream, work);
  });
  if (code) die("the stream to stall has faulted");
  return word.get();
}

void double_resume(uint64_t* stall) { __atomic_store_n(stall, 1, __ATOMIC_RELEASE); }

}  // extern "C"
