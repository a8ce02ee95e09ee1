// The shim's entry points on the CUDA double, called as PyTorch calls them.
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "../fencepool_torch/shim.cpp"

extern "C" {
uint64_t double_calls(const char* name);
uint64_t double_count(const char* name);
void double_set(const char* setting, uint64_t value);
void double_fault(int device, int code);
uint64_t* double_stall(const void* stream);
void double_resume(uint64_t* stall);
}

#define CHECK(holds) \
  if (!(holds)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #holds), std::_Exit(1)
#define CUDA(call) CHECK((call) == CUDA_SUCCESS)

namespace {

constexpr size_t kMib = 1 << 20, kBudget = 8 * kMib;
CUcontext contexts[2];
CUstream a, b;

// A storage, as PyTorch holds one.
struct Tensor {
  Tensor(size_t size, CUstream stream, int device = 0)
      : size(size), stream(stream), device(device), data(fencepool_shim_alloc(size, device, stream)) {}
  Tensor(const Tensor&) = delete;
  ~Tensor() { fencepool_shim_free(data, size, device, stream); }
  void fill(unsigned value, CUstream on) const { CUDA(cuMemsetD32Async(CUdeviceptr(data), value, 1, on)); }
  unsigned read() const {
    unsigned value = 0;
    CUDA(cuMemcpyDtoHAsync(&value, CUdeviceptr(data), 4, stream));
    CUDA(cuStreamSynchronize(stream));
    return value;
  }
  size_t size;
  CUstream stream;
  int device;
  void* data;
};

CUstream new_stream(int device = 0) {
  CUstream stream;
  CUDA(cuCtxPushCurrent(contexts[device]));
  CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  CUDA(cuCtxPopCurrent(nullptr));
  return stream;
}

fencepool_stats stats(int device = 0) {
  fencepool_pool* pool;
  fencepool_stats stats;
  check(fencepool_torch_pool(device, &pool));
  check(fencepool_pool_stats(pool, &stats, sizeof stats));
  fencepool_pool_destroy(pool);
  return stats;
}

// Whether `calls` throws exactly this type, with these words.
template <class Exception, class Calls>
bool throws(const char* words, Calls calls) {
  try {
    calls();
  } catch (const c10::Error& error) {
    if (typeid(error) == typeid(Exception) && std::strstr(error.what(), words)) return true;
    std::fprintf(stderr, "it threw: %s\n", error.what());
  }
  return false;
}

// Takes the whole budget on `next` while `stall` holds up a write of 1 to it. If that write is not
// waited for, it lands on the 2.
void assert_written_last(CUstream next, uint64_t* stall, CUstream stalled) {
  Tensor heir(kBudget, next);
  heir.fill(2, next);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  double_resume(stall);
  CUDA(cuStreamSynchronize(stalled));
  CHECK(heir.read() == 2);
}

void a_stream_reuses_with_no_driver_call() {
  for (CUstream stream : {CUstream(nullptr), a}) {
    void* first = Tensor(kMib, stream).data;
    uint64_t before = double_calls("");
    for (int i = 0; i < 100; i++) CHECK(Tensor(kMib, stream).data == first);
    CHECK(Tensor(0, b).data == nullptr);
    CHECK(double_calls("") == before);
  }
}

void another_stream_waits_for_what_it_reuses() {
  uint64_t *stall, waits = stats().waits;
  {
    Tensor all(kBudget, a);
    stall = double_stall(a);
    all.fill(1, a);
  }
  assert_written_last(b, stall, a);
  CHECK(stats().waits == waits + 1);
}

void a_recorded_stream_is_waited_for() {
  for (CUstream user : {b, CUstream(nullptr), new_stream(1)}) {
    uint64_t *stall, waits;
    {
      Tensor all(kBudget, a);
      fencepool_shim_record_stream(all.data, user);
      stall = double_stall(user);
      waits = stats().waits;
    }
    Tensor heir(kBudget, a);
    CHECK(stats().waits > waits);
    double_resume(stall);
    heir.read();
  }
  fencepool_shim_record_stream(nullptr, b);
  fencepool_shim_record_stream(&contexts, b);
}

void no_room_is_an_out_of_memory_error_and_passes() {
  using c10::OutOfMemoryError;
  CHECK(throws<OutOfMemoryError>("budget is 8388608", [] { Tensor(kBudget + 1, a); }));
  CHECK(throws<OutOfMemoryError>("CUDA out of memory.", [] { Tensor(SIZE_MAX, a); }));
  {
    Tensor all(kBudget, a);
    CHECK(throws<OutOfMemoryError>("no pending work can make room", [] { Tensor(1, b); }));
    CHECK(Tensor(kBudget, nullptr, 1).data && stats(1).peak_committed_bytes == kBudget);
  }
  fencepool_shim_empty_cache();
  double_set("capacity", 2 * kMib);
  CHECK(throws<OutOfMemoryError>("exhausted", [] { Tensor(4 * kMib, a); }));
  double_set("capacity", 1024 * kMib);
  Tensor(kBudget, b).fill(1, b);
}

void other_failures_are_plain_errors() {
  CHECK(throws<c10::Error>("no CUDA device 7", [] { Tensor(1, nullptr, 7); }));
  CHECK(throws<c10::Error>("negative", [] { Tensor(1, nullptr, -1); }));
  CHECK(throws<c10::Error>("per-thread", [] { Tensor(1, CU_STREAM_PER_THREAD); }));
  CHECK(throws<c10::Error>("graphs", [] { fencepool_shim_begin_private_pool(0, {}, {}); }));
  CHECK(fencepool_torch_free(&contexts) == FENCEPOOL_INVALID);
  CHECK(fencepool_torch_configure(0, 0, false) == FENCEPOOL_INVALID);
}

void a_tensor_outlives_a_forgotten_stream() {
  CUstream external = new_stream();
  uint64_t* stall;
  {
    Tensor all(kBudget, external);
    stall = double_stall(external);
    all.fill(1, external);
    check(fencepool_torch_forget_stream(external));
    CUDA(cuStreamDestroy(external));
  }
  // The driver gives its handle to the next stream, which inherits nothing.
  CHECK(new_stream() == external);
  assert_written_last(external, stall, external);
}

// Autograd's threads allocate too, and need not have a context yet.
void threads_share_the_budget_and_keep_their_context() {
  std::vector<std::jthread> threads;
  for (unsigned id = 0; id < 4; id++) {
    threads.emplace_back([id, stream = new_stream()] {
      CUcontext current;
      fencepool_shim_record_stream(Tensor(1, stream).data, b);
      CUDA(cuCtxGetCurrent(&current));
      CHECK(current == nullptr);
      CUDA(cuCtxSetCurrent(contexts[0]));
      for (unsigned round = 0; round < 100; round++) {
        Tensor own(kMib / 2 + round, stream);
        own.fill(id, stream);
        CHECK(own.read() == id);
      }
    });
  }
}

}  // namespace

int main(int count, char**) {
  CUDA(cuInit(0));
  for (int device : {0, 1}) CUDA(cuDevicePrimaryCtxRetain(&contexts[device], device));
  CUDA(cuCtxSetCurrent(contexts[0]));
  a = new_stream(), b = new_stream();
  CHECK(throws<c10::Error>("configure", [] { Tensor(1, a); }));
  bool slabs = count > 1;
  check(fencepool_torch_configure(kBudget, 120'000'000'000, slabs));
  for (auto test : {
           a_stream_reuses_with_no_driver_call,
           another_stream_waits_for_what_it_reuses,
           a_recorded_stream_is_waited_for,
           no_room_is_an_out_of_memory_error_and_passes,
           other_failures_are_plain_errors,
           a_tensor_outlives_a_forgotten_stream,
           threads_share_the_budget_and_keep_their_context,
       }) {
    test();
    fencepool_shim_empty_cache();
    CHECK(double_count("device_bytes") == 0 && double_count("peak_bytes") <= kBudget);
  }
  CHECK((double_calls("cuMemMap") == 0) == slabs);

  Tensor survivor(1, a);
  double_fault(0, CUDA_ERROR_ILLEGAL_ADDRESS);
  CHECK(throws<c10::Error>("ILLEGAL_ADDRESS", [] { Tensor(4 * kMib, b); }));
  std::printf("PyTorch's entry points passed, on %s\n", slabs ? "slabs" : "pages");
}
