#pragma once

// Asynchronous copies happen as late as they may: when a thread waits for them.

#include <cuda_runtime.h>

#include <array>
#include <vector>

namespace shardwright::emulation {

struct LateCopy {
  void* to;
  const void* from;
  size_t bytes;
  size_t commits_since = 0;
};

inline std::vector<LateCopy>& late_copies() {
  static std::array<std::vector<LateCopy>, 1024> by_thread;
  return by_thread[threadIdx.y * blockDim.x + threadIdx.x];
}

}  // namespace shardwright::emulation

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes != 0)
    __builtin_trap();
  shardwright::emulation::late_copies().push_back({to, from, bytes});
}

inline void __pipeline_commit() {
  for (auto& copy : shardwright::emulation::late_copies()) ++copy.commits_since;
}

inline void __pipeline_wait_prior(size_t latest_batches) {
  std::erase_if(shardwright::emulation::late_copies(), [&](const auto& copy) {
    if (copy.commits_since <= latest_batches) return false;
    std::memcpy(copy.to, copy.from, copy.bytes);
    return true;
  });
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
