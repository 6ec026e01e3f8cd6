#include <c10/cuda/CUDAStream.h>

#include "ops/cuda/fused_kernels.h"

namespace shardwright::ops {

const Kernels& kernels_for(const at::Tensor& x) {
  static const FusedKernels fused(
      []() -> void* { return c10::cuda::getCurrentCUDAStream().stream(); });
  return x.is_cuda() && FusedKernels::accept(x) ? fused : reference_kernels();
}

}  // namespace shardwright::ops
