#pragma once

// Stands in for CUDA's header, so that the host compiler can build our kernels for the CPU. It
// has what they use and no more.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <typeinfo>
#include <utility>

#include "ops/emulation/device.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __shared__ thread_local  // one block runs at a time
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

inline void __syncwarp() {
  shardwright::emulation::exchange_in_warp(0, 0);
}

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <typename Word>
void __stwb(Word* address, Word value) {
  shardwright::emulation::check_is_global(address);
  std::memcpy(address, &value, sizeof(Word));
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
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error;
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

/// So small a card that small tensors already make a kernel's blocks loop, and overflow its
/// shared memory.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 2 : 64 << 10;
  return cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel /*kernel*/, cudaFuncAttribute /*attribute*/,
                                 int /*value*/) {
  return cudaSuccess;
}

namespace shardwright::emulation {

template <auto kKernel>
struct Name {};

template <auto kKernel, typename = decltype(kKernel)>
struct Compiled;

/// Naming one lists the kernel in compiled_kernels(), as the program loads.
template <auto kKernel, typename... Parameters>
struct Compiled<kKernel, void (*)(Parameters...)> {
  static_assert(sizeof(std::tuple<Parameters...>) <= 4096, "a kernel's arguments may take 4 KiB");

  static std::function<void()> bind(void** arguments) {
    return [copies = std::tuple<Parameters...>{*static_cast<Parameters*>(*arguments++)...}] {
      std::apply(kKernel, copies);
    };
  }

  static cudaError_t launch(const cudaLaunchConfig_t* config, Parameters... arguments) {
    static_cast<void>(is_listed);
    return run_grid({config->gridDim, config->blockDim, config->dynamicSmemBytes},
                    [&] { kKernel(arguments...); });
  }

  static inline const bool is_listed =
      (compiled_kernels().push_back({typeid(Name<kKernel>).name(), bind}), true);
};

}  // namespace shardwright::emulation

#define cudaLaunchKernelEx(config, kernel, ...) \
  shardwright::emulation::Compiled<kernel>::launch(config, __VA_ARGS__)

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
