#include <c10/cuda/CUDAStream.h>

#include "optim/cuda/fused_kernels.h"

namespace shardwright::adamw {

const Kernels& kernels_for(at::Device device) {
  static const FusedKernels fused(
      []() -> void* { return c10::cuda::getCurrentCUDAStream().stream(); });
  if (device.is_cuda()) return fused;
  return device.is_cpu() ? cpu_kernels() : reference_kernels();
}

}  // namespace shardwright::adamw
