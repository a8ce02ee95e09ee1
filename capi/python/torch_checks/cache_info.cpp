// What `cudnn.benchmark` asks before it takes a workspace. Python has no other way to this call.
#include <c10/cuda/CUDACachingAllocator.h>

extern "C" __attribute__((visibility("default"))) size_t largest_block() {
  size_t largest = 0;
  c10::cuda::CUDACachingAllocator::cacheInfo(0, &largest);
  return largest;
}
