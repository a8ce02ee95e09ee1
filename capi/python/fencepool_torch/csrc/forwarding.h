// The calls that PyTorch's own allocator answers as they are.
//
// It is a template so that one source fits every supported version: a method that the version's
// interface lacks overrides nothing, and is never compiled.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace fencepool {

template <class Interface>
class Forwarding : public Interface {
  using Device = c10::DeviceIndex;
  using Pool = c10::MempoolId_t;

 protected:
  Interface* const native;
  explicit Forwarding(Interface* native) : native(native) {}

 public:
  bool initialized() { return native->initialized(); }
  void enable(bool caching) { native->enable(caching); }
  bool isEnabled() const { return native->isEnabled(); }
  double getMemoryFraction(Device device) { return native->getMemoryFraction(device); }
  std::vector<c10::cuda::CUDACachingAllocator::StreamSegmentSize> getExpandableSegmentSizes(
      Device device) {
    return native->getExpandableSegmentSizes(device);
  }
  void copy_data(void* to, const void* from, size_t size) const {
    native->copy_data(to, from, size);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) {
    return native->getIpcDevPtr(std::move(handle));
  }

  void markCaptureBegin(Device device) { native->markCaptureBegin(device); }
  void markCaptureEnd(Device device) { native->markCaptureEnd(device); }
  bool isCaptureContext(Device device) { return native->isCaptureContext(device); }
  int getPoolUseCount(Device device, Pool pool) { return native->getPoolUseCount(device, pool); }
  void releasePool(Device device, Pool pool) { native->releasePool(device, pool); }
  void setNoSplit(Device device, Pool pool) { native->setNoSplit(device, pool); }
  bool checkPoolLiveAllocations(Device device, Pool pool, const std::unordered_set<void*>& live) {
    return native->checkPoolLiveAllocations(device, pool, live);
  }
  std::shared_ptr<c10::cuda::CUDACachingAllocator::AllocatorState> getCheckpointState(Device device,
                                                                                      Pool pool) {
    return native->getCheckpointState(device, pool);
  }
  void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)> observer) {
    native->attachOomRejectionObserver(std::move(observer));
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) {
    native->recordAnnotation(fields);
  }
  bool supportsUserMetadata() { return native->supportsUserMetadata(); }
  void setUserMetadata(const std::string& metadata) { native->setUserMetadata(metadata); }
  std::string getUserMetadata() { return native->getUserMetadata(); }
};

}  // namespace fencepool
