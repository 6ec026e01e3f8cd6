#include <ATen/cuda/CUDAContextLight.h>

#include "base/check.h"
#include "base/gpu.h"
#include "base/kernel_launch.h"

namespace shardwright {

Gpu describe_gpu(int index) {
  const cudaDeviceProp& card = *at::cuda::getDeviceProperties(static_cast<c10::DeviceIndex>(index));
  return {static_cast<const char*>(card.name), card.major * 10 + card.minor};
}

void check_kernels_exist(int index) {
  const char* refusal = cuda::why_kernels_cannot_run();
  if (refusal == nullptr) return;
  const Gpu gpu = describe_gpu(index);
  fail<InputError>(
      "this build's CUDA kernels cannot run on {}: {}. Install shardwright again with CUDAARCHS={} "
      "in the environment, beside a torch and an nvcc that support that card, or give --device "
      "cpu.",
      gpu.str(), refusal, gpu.capability);
}

}  // namespace shardwright
