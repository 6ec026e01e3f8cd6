#pragma once

#include <cstdint>

/// What host code passes to a .cu file. Neither ATen nor CUDA is named here, so that nvcc never
/// parses the one and the host compiler never needs the other.
namespace shardwright::cuda {

enum class Dtype : uint8_t { kFloat, kBFloat16 };

/// Which copy of a kernel runs, and where. The stream belongs to the current device.
struct Launch {
  Dtype dtype;
  void* stream;
};

/// Returns the current device's current cudaStream_t.
using CurrentStream = void* (*)();

/// The runtime's reason, or null if the current device can run our kernels.
const char* why_kernels_cannot_run();

}  // namespace shardwright::cuda
