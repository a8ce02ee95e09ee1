// fencepool: a GPU memory pool. Generated from capi/src by `./tasks c header`.
//
// A call that returns a status leaves the cause of a failure in `fencepool_error_message`. A null
// handle or result pointer is `FENCEPOOL_INVALID`, and a handle that could not be made is set to
// null. Any thread may use any handle. Handles may be destroyed in any order, and destroying null
// does nothing.

#ifndef FENCEPOOL_H
#define FENCEPOOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A time-out that never passes. Time-outs are in nanoseconds.
#define FENCEPOOL_FOREVER 18446744073709551615ull

// The backend whose memory is the process's own, and whose queues are threads. Its one device is 0.
#define FENCEPOOL_BACKEND_HOST 0

// The backend for NVIDIA GPUs. It loads the driver when a device is opened.
#define FENCEPOOL_BACKEND_CUDA 1

// The backend for AMD GPUs. It loads libamdhip64 when a device is opened.
#define FENCEPOOL_BACKEND_HIP 2

// Pages, but slabs on HIP.
#define FENCEPOOL_GROWTH_DEFAULT 0

// One virtual range that grows page by page, if the device can. It takes less memory than slabs.
#define FENCEPOOL_GROWTH_PAGES 1

// Slabs from the driver's plain allocator.
#define FENCEPOOL_GROWTH_SLABS 2

// Memory on the device.
#define FENCEPOOL_MEMORY_DEVICE 0

// Managed memory, at one address for the host and the device.
#define FENCEPOOL_MEMORY_SHARED 1

// Pinned host memory.
#define FENCEPOOL_MEMORY_HOST 2

// How a call ended. A later version may add failures.
typedef enum fencepool_status {
  // It succeeded.
  FENCEPOOL_OK = 0,
  // An argument is wrong, and nothing has changed. Fix the call.
  FENCEPOOL_INVALID = 1,
  // Not even an empty pool could serve it. Ask for less, or raise the limit.
  FENCEPOOL_TOO_LARGE = 2,
  // The time-out passed. After an allocation, the message says where the memory was.
  FENCEPOOL_TIMED_OUT = 3,
  // The driver has no room. Release something.
  FENCEPOOL_OUT_OF_MEMORY = 4,
  // It cannot fit beside the memory that failed queues may still touch. Use another pool.
  FENCEPOOL_QUARANTINED = 5,
  // The driver, a queue or a semaphore failed. Work that depends on it is lost.
  FENCEPOOL_FAILED = 6,
  // The pool is closed.
  FENCEPOOL_CLOSED = 7,
  // The backend cannot do this.
  FENCEPOOL_UNSUPPORTED = 8,
  // The driver's library, or the device, is not there.
  FENCEPOOL_UNAVAILABLE = 9,
  // A bug in fencepool. Stop using the handles of this call.
  FENCEPOOL_INTERNAL = 10,
} fencepool_status;

// One device of one backend.
typedef struct fencepool_device fencepool_device;

// The work that a queue had been given at one moment.
typedef struct fencepool_event fencepool_event;

// Memory of one device, under one budget.
typedef struct fencepool_pool fencepool_pool;

// A stream as the pool sees it.
typedef struct fencepool_queue fencepool_queue;

// A 64-bit value that only grows, which the host and any queue may signal and wait for.
typedef struct fencepool_semaphore fencepool_semaphore;

// Describes a pool. A field that is 0 has its default.
typedef struct fencepool_pool_options {
  // `sizeof(fencepool_pool_options)`.
  uint64_t struct_size;
  // The most bytes that the pool ever holds from the driver. By default there is no limit.
  uint64_t budget;
  // How long `fencepool_alloc` waits for room. By default it never gives up.
  uint64_t timeout_ns;
  // With `block_count`, makes a lock-free pool of equal blocks. By default the pool is a heap.
  uint64_t block_size;
  // How many blocks of `block_size` there are.
  uint64_t block_count;
  // One of `FENCEPOOL_MEMORY_*`.
  uint32_t memory;
  // Unless 0, blocked requests are served in order, so that small ones cannot starve a large one.
  uint32_t fair;
} fencepool_pool_options;

// A pool's accounts. At rest, reserved + free + quarantined = committed.
typedef struct fencepool_stats {
  // Bytes in live allocations.
  uint64_t reserved_bytes;
  // Bytes that are cached, whether idle or pending.
  uint64_t free_bytes;
  // The part of `free_bytes` that work may still be using.
  uint64_t pending_bytes;
  // Bytes that a failed queue may still touch.
  uint64_t quarantined_bytes;
  // Bytes held from the driver.
  uint64_t committed_bytes;
  // The most that `committed_bytes` has been.
  uint64_t peak_committed_bytes;
  // The most that `committed_bytes` may be, or `UINT64_MAX`.
  uint64_t budget;
  // Live allocations.
  uint64_t reservations;
  // Slabs and virtual ranges held.
  uint64_t slabs;
  // Tries that got memory which was used before.
  uint64_t reused;
  // Tries that got memory with no earlier user.
  uint64_t fresh;
  // Tries that got memory to wait for on the device.
  uint64_t needs_wait;
  // Tries that found no room in the pool or the driver.
  uint64_t exhausted;
  // Tries that the budget stopped.
  uint64_t over_budget;
  // Pages and slabs obtained from the driver.
  uint64_t commits;
  // Pages and slabs given back.
  uint64_t decommits;
  // Driver events that the pool recorded on its own account.
  uint64_t events;
  // Times that it made a stream wait for another.
  uint64_t waits;
  // Driver events whose completion it asked to be woken for.
  uint64_t stalls;
} fencepool_stats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *fencepool_version(void);

// Opens device `ordinal` of one of `FENCEPOOL_BACKEND_*`. On CUDA it uses the primary context, as
// the CUDA runtime does.
enum fencepool_status fencepool_device_open(uint32_t backend,
                                            uint32_t ordinal,
                                            struct fencepool_device **result);

// The same, with one of `FENCEPOOL_GROWTH_*` for how its heaps take device memory.
enum fencepool_status fencepool_device_open_with(uint32_t backend,
                                                 uint32_t ordinal,
                                                 uint32_t growth,
                                                 struct fencepool_device **result);

// Gives up the handle. The device's pools go on.
void fencepool_device_destroy(struct fencepool_device *device);

// Creates a pool, which holds no memory yet. `options` may be null.
//
// # Safety
//
// `options` has as many bytes as its `struct_size` says.
enum fencepool_status fencepool_pool_create(const struct fencepool_device *device,
                                            const struct fencepool_pool_options *options,
                                            struct fencepool_pool **result);

// Gives up the handle, and does not wait. The pool's memory goes back to the driver once its queues
// have gone, every pointer has been freed and all work on it has completed.
void fencepool_pool_destroy(struct fencepool_pool *pool);

// Fails every present and later allocation, waits until all memory has been freed and has
// completed, and gives it back. After a time-out it can be called again.
enum fencepool_status fencepool_pool_close(const struct fencepool_pool *pool, uint64_t timeout_ns);

// Commits memory ahead of need, until the pool holds at least `bytes`.
enum fencepool_status fencepool_pool_reserve(const struct fencepool_pool *pool, uint64_t bytes);

// Gives back idle memory until the pool holds `bytes` at most, or has no more to give. It does not
// wait for work.
enum fencepool_status fencepool_pool_trim(const struct fencepool_pool *pool, uint64_t bytes);

// Changes the budget, and wakes blocked allocations. 0 means no limit. `FENCEPOOL_TOO_LARGE` if a
// trim cannot get the pool down to it.
enum fencepool_status fencepool_pool_set_budget(const struct fencepool_pool *pool, uint64_t bytes);

// Lets kernels on `peer` use the pool's memory, both what it has and what it obtains later. Enabling
// peer access in the driver does not do that for pages.
enum fencepool_status fencepool_pool_allow_peer(const struct fencepool_pool *pool,
                                                const struct fencepool_device *peer);

// Reads the accounts. `size` is `sizeof(fencepool_stats)`.
//
// # Safety
//
// `result` has `size` bytes.
enum fencepool_status fencepool_pool_stats(const struct fencepool_pool *pool,
                                           struct fencepool_stats *result,
                                           size_t size);

// Creates a stream, and a queue on it that allocates from `pool`.
enum fencepool_status fencepool_queue_create(const struct fencepool_pool *pool,
                                             struct fencepool_queue **result);

// Creates a queue on a `cudaStream_t`, `CUstream` or `hipStream_t`. Null is the default stream. The
// per-thread one is refused on HIP, and on CUDA takes work only from the calling thread.
//
// # Safety
//
// The stream belongs to the pool's device, and outlives the queue. On HIP it outlives the pool too.
enum fencepool_status fencepool_queue_create_on(const struct fencepool_pool *pool,
                                                void *stream,
                                                struct fencepool_queue **result);

// Gives up the queue, and does not wait. Its work finishes, and its pointers can be freed on any
// other queue of the device.
void fencepool_queue_destroy(struct fencepool_queue *queue);

// The CUDA or HIP stream, to launch work on. `FENCEPOOL_UNSUPPORTED` on the host.
enum fencepool_status fencepool_queue_stream(const struct fencepool_queue *queue, void **result);

// Allocates for the queue's later work, aligned to 256. When the pool is full it waits, until the
// pool's time-out. Size 0 gives null.
enum fencepool_status fencepool_alloc(const struct fencepool_queue *queue,
                                      uint64_t size,
                                      void **result);

// As `fencepool_alloc`, from any pool of the queue's device (null for its own), with an alignment
// that is a power of two (0 for the usual) and a time-out of its own (0 to try once).
enum fencepool_status fencepool_alloc_with(const struct fencepool_queue *queue,
                                           const struct fencepool_pool *pool,
                                           uint64_t size,
                                           uint64_t alignment,
                                           uint64_t timeout_ns,
                                           void **result);

// Frees a pointer in the queue's order: work enqueued there so far may still use it. It does not
// wait or call the driver. Null does nothing, and a pointer that is not live is `FENCEPOOL_INVALID`.
//
// # Safety
//
// The pointer has not been freed and handed out again. Every other queue whose work may still use
// it has been named to `fencepool_record_use`, or this queue has waited for that work.
enum fencepool_status fencepool_free(const struct fencepool_queue *queue,
                                     void *pointer);

// Keeps a pointer's memory from reuse until all the work that this queue has at its free has
// completed. It adds no order: first wait for the queue that allocated it.
enum fencepool_status fencepool_record_use(const struct fencepool_queue *queue,
                                           const void *pointer);

// Calls `function(data)` on another thread, in the queue's order. Later work waits for it.
//
// # Safety
//
// The function returns, and waits for no later work. On CUDA and HIP it calls neither the driver
// nor this library, except for `fencepool_free`.
enum fencepool_status fencepool_queue_call(const struct fencepool_queue *queue,
                                           void (*function)(void *data),
                                           void *data);

// Blocks until the work enqueued so far has completed.
enum fencepool_status fencepool_queue_synchronize(const struct fencepool_queue *queue,
                                                  uint64_t timeout_ns);

// Makes an event for the work enqueued so far.
enum fencepool_status fencepool_queue_record(const struct fencepool_queue *queue,
                                             struct fencepool_event **result);

// Orders the queue's later work after an event. The host does not wait. The queue then reuses what
// was freed ahead of the event at once.
enum fencepool_status fencepool_queue_wait(const struct fencepool_queue *queue,
                                           const struct fencepool_event *event);

// Whether the event's work has completed. It does not wait.
enum fencepool_status fencepool_event_query(const struct fencepool_event *event, bool *result);

// Blocks until the event's work has completed.
enum fencepool_status fencepool_event_synchronize(const struct fencepool_event *event,
                                                  uint64_t timeout_ns);

// Gives up the event. Waits that are already enqueued keep their meaning.
void fencepool_event_destroy(struct fencepool_event *event);

// Creates a semaphore.
enum fencepool_status fencepool_semaphore_create(uint64_t initial,
                                                 struct fencepool_semaphore **result);

// Gives up the semaphore. Signals that queues have submitted still take effect, and a queue that
// waits for a higher value fails.
void fencepool_semaphore_destroy(struct fencepool_semaphore *semaphore);

// The present value, or `FENCEPOOL_FAILED`. It does not wait.
enum fencepool_status fencepool_semaphore_query(const struct fencepool_semaphore *semaphore,
                                                uint64_t *result);

// Raises the value from the host. `FENCEPOOL_INVALID` if that is no increase, or if a queue's lower
// signal is still under way.
enum fencepool_status fencepool_semaphore_signal(const struct fencepool_semaphore *semaphore,
                                                 uint64_t value);

// Blocks until the value is at least `value`.
enum fencepool_status fencepool_semaphore_wait(const struct fencepool_semaphore *semaphore,
                                               uint64_t value,
                                               uint64_t timeout_ns);

// Fails the semaphore for good. Every present and later waiter gets `FENCEPOOL_FAILED` with the
// first message, and so do the queues among them.
//
// # Safety
//
// `message` ends in a zero byte.
enum fencepool_status fencepool_semaphore_fail(const struct fencepool_semaphore *semaphore,
                                               const char *message);

// Orders the queue's later work after the semaphore reaches `value`. The host does not wait, and
// the signal need not have been submitted.
enum fencepool_status fencepool_queue_wait_for(const struct fencepool_queue *queue,
                                               const struct fencepool_semaphore *semaphore,
                                               uint64_t value);

// Has the semaphore reach `value` when the work enqueued so far has completed.
enum fencepool_status fencepool_queue_signal(const struct fencepool_queue *queue,
                                             const struct fencepool_semaphore *semaphore,
                                             uint64_t value);

// Why this thread's last failed call failed. It is never null, and lasts until another call fails
// on this thread.
const char *fencepool_error_message(void);

// Sets up the `fencepool_torch_*` calls, once. The budget is for each device, and 0 means no limit.
// `slabs` takes memory from `cuMemAlloc`, which peer devices can reach, and not in pages.
enum fencepool_status fencepool_torch_configure(uint64_t budget, uint64_t timeout_ns, bool slabs);

// Allocates on a CUDA stream. It waits only for memory that has been freed already, so the caller
// may hold Python's lock. While the stream has memory of its own to reuse, it makes no driver call.
//
// # Safety
//
// The stream is alive, and is passed to `fencepool_torch_forget_stream` before it is destroyed.
enum fencepool_status fencepool_torch_alloc(size_t size, int device, void *stream, void **result);

// Frees in the order of the allocation's stream, and of every recorded one. It makes no driver call.
//
// # Safety
//
// The pointer has not been freed and handed out again.
enum fencepool_status fencepool_torch_free(void *pointer);

// Keeps the memory from reuse until the work that `stream` has at its free has completed. As in
// PyTorch's own allocator, a pointer from elsewhere is ignored.
//
// # Safety
//
// As for `fencepool_torch_alloc`.
enum fencepool_status fencepool_torch_record_stream(void *pointer, void *stream);

// Lets go of a stream that is about to be destroyed. It does not wait for the stream's work.
enum fencepool_status fencepool_torch_forget_stream(void *stream);

// Waits for the work on every stream, and gives all free memory back to the driver.
enum fencepool_status fencepool_torch_empty_cache(void);

// A new handle to a device's pool, for its statistics and its budget.
enum fencepool_status fencepool_torch_pool(int device, struct fencepool_pool **result);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FENCEPOOL_H */
