// PyTorch's GPU trace hooks, which report its records, waits and synchronisations.
//
// There is one slot for them, which PyTorch's stream sanitizer wants too. So whoever else takes the
// slot is put behind these, and gets every call.
#pragma once

#include <c10/core/SymBool.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAFunctions.h>

#include "plugin.h"

namespace fencepool {

// The hooks are part of a wider interface, of which the slot's users call nothing else. Versions of
// PyTorch differ in it, so these do not say `override`.
struct NoInterpreter : c10::impl::PyInterpreterVTable {
  using Tensor = const c10::TensorImpl*;
  using Operator = const c10::OperatorHandle&;
  using Stack = torch::jit::Stack*;

#define UNUSED(type, ...) \
  type __VA_ARGS__ const { C10_THROW_ERROR(Error, "fencepool is no Python interpreter"); }
  UNUSED(void, incref(PyObject*))
  UNUSED(void, decref(PyObject*))
  UNUSED(bool, try_incref(const c10::impl::PyObjectSlot&))
  UNUSED(size_t, refcnt(PyObject*))
  UNUSED(c10::intrusive_ptr<c10::TensorImpl>, detach(Tensor))
  UNUSED(void, dispatch(Operator, Stack))
  UNUSED(void, reportErrorCallback(PyObject*, c10::DispatchKey))
  UNUSED(void, python_op_registration_trampoline(Operator, c10::DispatchKey, c10::DispatchKeySet,
                                                 Stack, bool, bool))
  UNUSED(void, throw_abstract_impl_not_imported_error(std::string, const char*, const char*))
  UNUSED(void, python_dispatcher(Operator, c10::DispatchKeySet, Stack))
  UNUSED(bool, is_contiguous(Tensor, at::MemoryFormat))
  UNUSED(c10::SymBool, sym_is_contiguous(Tensor, at::MemoryFormat))
  UNUSED(bool, is_strides_like(Tensor, at::MemoryFormat))
  UNUSED(bool, is_non_overlapping_and_dense(Tensor))
  UNUSED(c10::Device, device(Tensor))
  UNUSED(int64_t, dim(Tensor))
  UNUSED(c10::IntArrayRef, strides(Tensor))
  UNUSED(c10::IntArrayRef, sizes(Tensor))
  UNUSED(c10::SymIntArrayRef, sym_sizes(Tensor))
  UNUSED(c10::Layout, layout(Tensor))
  UNUSED(int64_t, numel(Tensor))
  UNUSED(c10::SymInt, sym_numel(Tensor))
  UNUSED(c10::SymIntArrayRef, sym_strides(Tensor))
  UNUSED(c10::SymInt, sym_storage_offset(Tensor))
  UNUSED(bool, backed_size_oblivious())
  UNUSED(void, reset_backward_hooks(Tensor))
#undef UNUSED
};

// A hook that fails only leaves the pool knowing less. A fault of the device is reported by the
// next allocation, and by PyTorch's own calls.
class Hooks final : public NoInterpreter {
  using Type = c10::DeviceType;
  using Interpreter = c10::impl::PyInterpreter;

  // A default stream's handle means that of the current device.
  static int current() { return c10::cuda::current_device(); }

  const Interpreter ours{this};
  std::atomic<const Interpreter*> behind{nullptr};

 public:
  // Call it again after anything else has taken the slot.
  void take_slot() {
    const Interpreter* other = c10::impl::GPUTrace::gpuTraceState.exchange(&ours);
    if (other != &ours) behind = other;
    c10::impl::GPUTrace::haveState = true;
  }

  std::string name() const override { return "fencepool"; }

#define PASS_ON(call) \
  if (const Interpreter* next = behind.load(std::memory_order_acquire)) (*next)->call

  void trace_gpu_stream_creation(Type type, uintptr_t stream) const override {
    if (type == c10::kCUDA) fencepool_plugin_stream_created(stream);
    PASS_ON(trace_gpu_stream_creation(type, stream));
  }
  void trace_gpu_event_record(Type type, uintptr_t event, uintptr_t stream) const override {
    if (type == c10::kCUDA) fencepool_plugin_event_recorded(event, current(), stream);
    PASS_ON(trace_gpu_event_record(type, event, stream));
  }
  void trace_gpu_event_wait(Type type, uintptr_t event, uintptr_t stream) const override {
    if (type == c10::kCUDA) fencepool_plugin_event_awaited(event, current(), stream);
    PASS_ON(trace_gpu_event_wait(type, event, stream));
  }
  void trace_gpu_event_deletion(Type type, uintptr_t event) const override {
    if (type == c10::kCUDA) fencepool_plugin_event_deleted(event);
    PASS_ON(trace_gpu_event_deletion(type, event));
  }
  // PyTorch reports a synchronisation before it waits.
  void trace_gpu_stream_synchronization(Type type, uintptr_t stream) const override {
    if (type == c10::kCUDA) fencepool_plugin_synchronizing_stream(current(), stream);
    PASS_ON(trace_gpu_stream_synchronization(type, stream));
  }
  void trace_gpu_device_synchronization(Type type) const override {
    if (type == c10::kCUDA) fencepool_plugin_synchronizing_device(current());
    PASS_ON(trace_gpu_device_synchronization(type));
  }
  void trace_gpu_event_synchronization(Type type, uintptr_t event) const override {
    PASS_ON(trace_gpu_event_synchronization(type, event));
  }
  void trace_gpu_event_creation(Type type, uintptr_t event) const override {
    PASS_ON(trace_gpu_event_creation(type, event));
  }
  void trace_gpu_memory_allocation(Type type, uintptr_t pointer) const override {
    PASS_ON(trace_gpu_memory_allocation(type, pointer));
  }
  void trace_gpu_memory_deallocation(Type type, uintptr_t pointer) const override {
    PASS_ON(trace_gpu_memory_deallocation(type, pointer));
  }
#undef PASS_ON
};

}  // namespace fencepool
