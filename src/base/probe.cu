#include <cuda_runtime.h>

#include "base/kernel_launch.h"

namespace shardwright::cuda {
namespace {

/// Compiled for the same cards as every other kernel.
__global__ void probe_kernel() {}

}  // namespace

const char* why_kernels_cannot_run() {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, probe_kernel) == cudaSuccess) return nullptr;
  return cudaGetErrorString(cudaGetLastError());
}

}  // namespace shardwright::cuda
