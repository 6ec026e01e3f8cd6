#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <cuda_runtime_api.h>

#include "base/check.h"
#include "base/pinned_memory.h"

namespace shardwright {

at::Tensor pinned_bytes(int64_t bytes, c10::Device device) {
  if (!device.is_cuda() || bytes == 0) {
    return at::empty({bytes}, at::dtype(at::kByte).pinned_memory(!device.is_cpu()));
  }
  const c10::DeviceGuard guard(device);
  void* memory = nullptr;
  if (cudaHostAlloc(&memory, bytes, cudaHostAllocPortable) != cudaSuccess) {
    fail("cannot pin {} more MiB of host memory ({}): offload less, or use more ranks", bytes >> 20,
         cudaGetErrorString(cudaGetLastError()));
  }
  // Freeing waits for the copies that are still on their way.
  return at::from_blob(
      memory, {bytes}, [](void* pinned) { cudaFreeHost(pinned); }, at::kByte);
}

}  // namespace shardwright
