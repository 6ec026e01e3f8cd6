#pragma once

// Stands in for CUDA's header, so that the host compiler can build our kernels for the CPU. It
// has what they use and no more.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <utility>

#include "ops/emulation/device.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time
#define __expf(x) expf(x)
#define __fdividef(x, y) ((x) / (y))
#define rsqrtf(x) (1.0F / sqrtf(x))

using dim3 = shardwright::emulation::Extent;

inline const dim3& threadIdx = shardwright::emulation::place.thread;
inline const dim3& blockIdx = shardwright::emulation::place.block;
inline const dim3& blockDim = shardwright::emulation::place.threads;
inline const dim3& gridDim = shardwright::emulation::place.blocks;

inline void __syncthreads() {
  shardwright::emulation::wait_for_block();
}

template <typename T>
T __shfl_xor_sync(unsigned /*all_lanes*/, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = shardwright::emulation::exchange_in_warp(bits, distance);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

struct float2 {
  float x;
  float y;
};

inline unsigned __float_as_uint(float value) {
  return std::bit_cast<unsigned>(value);
}

inline float __uint_as_float(unsigned bits) {
  return std::bit_cast<float>(bits);
}

inline unsigned atomicMax(unsigned* address, unsigned value) {
  return std::exchange(*address, std::max(*address, value));
}

using cudaStream_t = void*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
constexpr int cudaDevAttrMultiProcessorCount = 0;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error;
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

/// So few processors that small tensors already make a kernel's blocks loop.
inline cudaError_t cudaDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) {
  *value = 2;
  return cudaSuccess;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  static_assert(sizeof(copies) <= 4096, "a kernel's arguments may take 4 KiB");
  return shardwright::emulation::run_grid(config->gridDim, config->blockDim,
                                          [&] { std::apply(kernel, copies); });
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
