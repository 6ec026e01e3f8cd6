#pragma once

#include <string>

namespace shardwright {

struct Gpu {
  static constexpr int kFirstWithBf16 = 80;
  static constexpr int kFirstWithFp8 = 89;

  std::string name;
  int capability = 0;  ///< 90 for 9.0

  /// For messages: "NVIDIA H100 (compute capability 9.0)".
  std::string str() const {
    return name + " (compute capability " + std::to_string(capability / 10) + "." +
           std::to_string(capability % 10) + ")";
  }
};

/// Makes no context. In a build without CUDA the result is empty.
Gpu describe_gpu(int index);

/// Throws InputError, naming the card, unless this build has kernels for the current device.
void check_kernels_exist(int index);

}  // namespace shardwright
