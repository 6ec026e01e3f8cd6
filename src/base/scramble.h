#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SHARDWRIGHT_EVERYWHERE __host__ __device__ __forceinline__
#else
#define SHARDWRIGHT_EVERYWHERE [[gnu::always_inline]] inline
#endif

namespace shardwright {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

/// SplitMix64's output function. Saved runs rely on its values.
SHARDWRIGHT_EVERYWHERE uint64_t scramble(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

}  // namespace shardwright
