// Every function of the C library, on the backend that the argument names.
#include <fencepool.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB (UINT64_C(1) << 20)
#define PATIENCE UINT64_C(120000000000)

#define CHECK(holds) check(holds, __LINE__, #holds)
#define OK(call) CHECK((call) == FENCEPOOL_OK)
#define FAILS(call, status, words) \
  CHECK((call) == FENCEPOOL_##status && strstr(fencepool_error_message(), words))

static void check(bool holds, int line, const char *text) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\nlast error: %s\n", line, text, fencepool_error_message());
  _Exit(1);
}

static uint32_t backend;
static fencepool_device *device;
// Each test starts with these: a budget of 4 MiB, two queues, and a semaphore at 0.
static fencepool_pool *pool;
static fencepool_queue *a, *b;
static fencepool_semaphore *gate;

static fencepool_pool *make_pool(fencepool_pool_options options) {
  fencepool_pool *made;
  options.struct_size = sizeof options;
  OK(fencepool_pool_create(device, &options, &made));
  return made;
}

static fencepool_stats stats_of(const fencepool_pool *of) {
  fencepool_stats stats;
  OK(fencepool_pool_stats(of, &stats, sizeof stats));
  return stats;
}

static void twice(void *word) { *(int *)word *= 2; }
static void plus_one(void *word) { *(int *)word += 1; }

static void events_order_work_on_memory_of_another_pool(void) {
  fencepool_pool *pinned = make_pool((fencepool_pool_options){.memory = FENCEPOOL_MEMORY_HOST});
  fencepool_event *event;
  void *word;
  bool done;
  OK(fencepool_alloc_with(a, pinned, sizeof(int), 1 << 16, 0, &word));
  CHECK((uintptr_t)word % (1 << 16) == 0);
  CHECK(stats_of(pinned).reservations == 1 && stats_of(pinned).budget == UINT64_MAX);
  *(int *)word = 3;
  OK(fencepool_queue_wait_for(a, gate, 1));
  OK(fencepool_queue_call(a, twice, word));
  OK(fencepool_queue_record(a, &event));
  OK(fencepool_queue_wait(b, event));
  OK(fencepool_queue_call(b, plus_one, word));
  OK(fencepool_queue_signal(b, gate, 2));
  OK(fencepool_event_query(event, &done));
  CHECK(!done);
  FAILS(fencepool_event_synchronize(event, 1000000), TIMED_OUT, "");
  OK(fencepool_semaphore_signal(gate, 1));
  OK(fencepool_semaphore_wait(gate, 2, FENCEPOOL_FOREVER));
  OK(fencepool_event_query(event, &done));
  CHECK(done && *(int *)word == 7);
  fencepool_event_destroy(event);
  OK(fencepool_free(b, word));
  OK(fencepool_pool_close(pinned, PATIENCE));
  fencepool_pool_destroy(pinned);
}

static void a_recorded_use_delays_reuse(void) {
  void *all, *again;
  OK(fencepool_alloc(a, 4 * MIB, &all));
  OK(fencepool_queue_wait_for(b, gate, 1));
  OK(fencepool_record_use(b, all));
  OK(fencepool_free(a, all));
  FAILS(fencepool_alloc_with(a, NULL, MIB, 0, 0, &again), TIMED_OUT, "4194304 pending");
  CHECK(again == NULL && stats_of(pool).pending_bytes == 4 * MIB);
  OK(fencepool_semaphore_signal(gate, 1));
  OK(fencepool_alloc(a, 4 * MIB, &again));
  CHECK(again == all);
  OK(fencepool_free(a, again));
}

static void *allocate_one_more(void *result) {
  CHECK(*fencepool_error_message() == 0);
  OK(fencepool_alloc(b, 2 * MIB, result));
  return NULL;
}

static void a_raised_budget_wakes_a_blocked_thread(void) {
  void *all, *more;
  pthread_t thread;
  OK(fencepool_alloc(a, 4 * MIB, &all));
  FAILS(fencepool_pool_set_budget(pool, MIB), TOO_LARGE, "cannot get below");
  CHECK(pthread_create(&thread, NULL, allocate_one_more, &more) == 0);
  while (stats_of(pool).over_budget < 2) sched_yield();
  OK(fencepool_pool_set_budget(pool, 0));
  CHECK(pthread_join(thread, NULL) == 0);
  CHECK(stats_of(pool).reserved_bytes == 6 * MIB);
  OK(fencepool_free(a, all));
  OK(fencepool_free(b, more));
}

static void reserve_trim_and_close_move_the_accounts(void) {
  void *pointer;
  OK(fencepool_pool_reserve(pool, 4 * MIB));
  CHECK(stats_of(pool).committed_bytes == 4 * MIB && stats_of(pool).free_bytes == 4 * MIB);
  OK(fencepool_pool_trim(pool, 0));
  CHECK(stats_of(pool).committed_bytes == 0 && stats_of(pool).peak_committed_bytes == 4 * MIB);
  OK(fencepool_alloc(a, 1, &pointer));
  FAILS(fencepool_pool_close(pool, 0), TIMED_OUT, "256 live");
  OK(fencepool_free(a, pointer));
  FAILS(fencepool_alloc(a, 1, &pointer), CLOSED, "closed");
}

static void a_fixed_pool_times_out_and_outlives_its_handle(void) {
  fencepool_pool *fixed = make_pool(
      (fencepool_pool_options){.block_size = 512, .block_count = 1, .timeout_ns = 1000, .fair = 1});
  fencepool_queue *queue;
  void *block, *second;
  OK(fencepool_queue_create(fixed, &queue));
  fencepool_pool_destroy(fixed);
  OK(fencepool_alloc(queue, 512, &block));
  FAILS(fencepool_alloc(queue, 513, &second), TOO_LARGE, "512");
  FAILS(fencepool_alloc(queue, 1, &second), TIMED_OUT, "exhausted");
  OK(fencepool_free(queue, block));
  OK(fencepool_queue_synchronize(queue, PATIENCE));
  fencepool_queue_destroy(queue);
}

static void a_failed_semaphore_fails_its_waiters(void) {
  uint64_t value;
  OK(fencepool_semaphore_signal(gate, 5));
  OK(fencepool_semaphore_query(gate, &value));
  CHECK(value == 5);
  FAILS(fencepool_semaphore_signal(gate, 5), INVALID, "5");
  OK(fencepool_queue_wait_for(a, gate, 6));
  OK(fencepool_semaphore_fail(gate, "the producer died \xff"));
  FAILS(fencepool_semaphore_wait(gate, 6, PATIENCE), FAILED, "the producer died");
  FAILS(fencepool_queue_synchronize(a, PATIENCE), FAILED, "the producer died");
}

static void a_queue_can_sit_on_the_callers_stream(void) {
  fencepool_queue *borrower;
  void *stream, *same;
  if (backend == FENCEPOOL_BACKEND_HOST) {
    FAILS(fencepool_queue_stream(a, &stream), UNSUPPORTED, "CUDA or HIP");
    FAILS(fencepool_queue_create_on(pool, NULL, &borrower), UNSUPPORTED, "no streams");
    return;
  }
  if (backend == FENCEPOOL_BACKEND_HIP) {
    FAILS(fencepool_queue_create_on(pool, (void *)2, &borrower), INVALID, "per-thread");
  } else {
    OK(fencepool_queue_create_on(pool, (void *)2, &borrower));
    OK(fencepool_queue_synchronize(borrower, PATIENCE));
    fencepool_queue_destroy(borrower);
  }
  OK(fencepool_queue_stream(a, &stream));
  OK(fencepool_queue_create_on(pool, stream, &borrower));
  OK(fencepool_queue_stream(borrower, &same));
  CHECK(stream != NULL && same == stream);
  OK(fencepool_queue_synchronize(borrower, PATIENCE));
  fencepool_queue_destroy(borrower);
}

static void bad_pointers_and_sizes_are_named_and_change_nothing(void) {
  void *pointer, *none = &none;
  OK(fencepool_alloc(a, 0, &none));
  CHECK(none == NULL);
  OK(fencepool_free(a, NULL));
  FAILS(fencepool_alloc(a, UINT64_MAX, &none), TOO_LARGE, "bytes");
  FAILS(fencepool_alloc(a, 4 * MIB + 1, &none), TOO_LARGE, "budget");
  FAILS(fencepool_alloc_with(a, NULL, 1, 3, 0, &none), INVALID, "alignment");
  FAILS(fencepool_alloc(a, 1, NULL), INVALID, "`result` is null");
  OK(fencepool_alloc(a, 1024, &pointer));
  FAILS(fencepool_free(a, &none), INVALID, "foreign");
  FAILS(fencepool_free(a, (char *)pointer + 256), INVALID, "");
  CHECK(stats_of(pool).reservations == 1);
  OK(fencepool_free(a, pointer));
  FAILS(fencepool_free(a, pointer), INVALID, "already freed");
  FAILS(fencepool_record_use(b, pointer), INVALID, "already freed");
}

static void bad_handles_and_options_are_named(void) {
  fencepool_pool_options options = {0};
  fencepool_pool *no_pool = pool;
  fencepool_device *no_device;
  fencepool_stats stats;
  FAILS(fencepool_pool_create(device, &options, &no_pool), INVALID, "size");
  CHECK(no_pool == NULL);
  options = (fencepool_pool_options){.struct_size = sizeof options, .memory = 9};
  FAILS(fencepool_pool_create(device, &options, &no_pool), INVALID, "memory 9");
  options = (fencepool_pool_options){.struct_size = sizeof options, .block_size = 256};
  FAILS(fencepool_pool_create(device, &options, &no_pool), INVALID, "blocks");
  FAILS(fencepool_pool_stats(pool, &stats, 8), INVALID, "size");
  FAILS(fencepool_device_open(77, 0, &no_device), INVALID, "backend 77");
  FAILS(fencepool_device_open(backend, 99, &no_device), UNAVAILABLE, "device");
  FAILS(fencepool_pool_create(NULL, NULL, &no_pool), INVALID, "`device` is null");
  FAILS(fencepool_pool_trim(NULL, 0), INVALID, "`pool` is null");
  FAILS(fencepool_queue_wait(a, NULL), INVALID, "`event` is null");
  FAILS(fencepool_queue_call(a, NULL, NULL), INVALID, "`function` is null");
  FAILS(fencepool_queue_signal(NULL, gate, 1), INVALID, "`queue` is null");
  FAILS(fencepool_semaphore_fail(gate, NULL), INVALID, "`message` is null");
  fencepool_device_destroy(NULL);
  fencepool_pool_destroy(NULL);
  fencepool_queue_destroy(NULL);
  fencepool_event_destroy(NULL);
  fencepool_semaphore_destroy(NULL);
}

static void a_program_built_with_a_later_header_is_served(void) {
  struct { fencepool_pool_options known; uint64_t later; } options = {{.budget = MIB}, 1};
  struct { fencepool_stats known; uint64_t later; } stats = {{0}, 1};
  fencepool_pool *made;
  options.known.struct_size = sizeof options;
  FAILS(fencepool_pool_create(device, &options.known, &made), UNSUPPORTED, "newer");
  options.later = 0;
  OK(fencepool_pool_create(device, &options.known, &made));
  OK(fencepool_pool_stats(made, &stats.known, sizeof stats));
  CHECK(stats.known.budget == MIB && stats.later == 0);
  fencepool_pool_destroy(made);
}

static uint64_t commits_for_two_pages(uint32_t growth) {
  fencepool_device *chosen, *peer;
  fencepool_pool *heap;
  fencepool_queue *queue;
  void *bytes;
  OK(fencepool_device_open_with(backend, 0, growth, &chosen));
  OK(fencepool_device_open(backend, 1, &peer));
  OK(fencepool_pool_create(chosen, NULL, &heap));
  OK(fencepool_queue_create(heap, &queue));
  OK(fencepool_alloc(queue, 4 * MIB, &bytes));
  OK(fencepool_pool_allow_peer(heap, peer));
  OK(fencepool_free(queue, bytes));
  uint64_t commits = stats_of(heap).commits;
  OK(fencepool_pool_close(heap, PATIENCE));
  fencepool_queue_destroy(queue);
  fencepool_pool_destroy(heap);
  fencepool_device_destroy(chosen);
  fencepool_device_destroy(peer);
  return commits;
}

static void pages_or_slabs_can_be_chosen(void) {
  fencepool_device *none;
  FAILS(fencepool_device_open_with(backend, 0, 3, &none), INVALID, "growth 3");
  FAILS(fencepool_pool_allow_peer(pool, NULL), INVALID, "`peer` is null");
  if (backend == FENCEPOOL_BACKEND_HOST) {
    FAILS(fencepool_device_open_with(backend, 0, FENCEPOOL_GROWTH_SLABS, &none), UNSUPPORTED, "host");
    return;
  }
  uint64_t usual = backend == FENCEPOOL_BACKEND_CUDA ? 2 : 1;
  CHECK(commits_for_two_pages(FENCEPOOL_GROWTH_DEFAULT) == usual);
  CHECK(commits_for_two_pages(FENCEPOOL_GROWTH_PAGES) == 2);
  CHECK(commits_for_two_pages(FENCEPOOL_GROWTH_SLABS) == 1);
}

static int threads(void) {
  FILE *status = fopen("/proc/self/status", "r");
  char line[256];
  int count = 0;
  while (status && fgets(line, sizeof line, status)) sscanf(line, "Threads: %d", &count);
  CHECK(count > 0 && fclose(status) == 0);
  return count;
}

int main(int count, char **arguments) {
  void (*const tests[])(void) = {
      events_order_work_on_memory_of_another_pool,
      a_recorded_use_delays_reuse,
      a_raised_budget_wakes_a_blocked_thread,
      reserve_trim_and_close_move_the_accounts,
      a_fixed_pool_times_out_and_outlives_its_handle,
      a_failed_semaphore_fails_its_waiters,
      a_queue_can_sit_on_the_callers_stream,
      bad_pointers_and_sizes_are_named_and_change_nothing,
      bad_handles_and_options_are_named,
      a_program_built_with_a_later_header_is_served,
      pages_or_slabs_can_be_chosen,
  };
  const char *const backends[] = {"host", "cuda", "hip"};
  CHECK(count == 2);
  while (backend < 3 && strcmp(backends[backend], arguments[1]) != 0) backend++;
  OK(fencepool_device_open(backend, 0, &device));
  size_t ran = 0;
  for (; ran < sizeof tests / sizeof *tests; ran++) {
    pool = make_pool((fencepool_pool_options){.budget = 4 * MIB, .timeout_ns = PATIENCE});
    OK(fencepool_queue_create(pool, &a));
    OK(fencepool_queue_create(pool, &b));
    OK(fencepool_semaphore_create(0, &gate));
    tests[ran]();
    OK(fencepool_pool_close(pool, PATIENCE));
    CHECK(stats_of(pool).committed_bytes == 0);
    fencepool_pool_destroy(pool);
    fencepool_queue_destroy(a);
    fencepool_queue_destroy(b);
    fencepool_semaphore_destroy(gate);
  }
  fencepool_device_destroy(device);
  // A queue's thread ends a moment after its handle, and valgrind should see that it leaves nothing.
  while (backend == FENCEPOOL_BACKEND_HOST && threads() > 1) sched_yield();
  printf("fencepool %s on %s: %zu tests passed\n", fencepool_version(), arguments[1], ran);
}
