#include "ops/context_kernels.h"

namespace shardwright::ops::context {

Attended attend_suffixes(const Qkv& inputs, const Suffixes& suffixes) {
  return attend_in_tiles(kCpuTileKernel, inputs, suffixes);
}

Qkv attend_suffixes_backward(const at::Tensor& gradient, const Qkv& inputs,
                             const Attended& attended, const Suffixes& suffixes) {
  return attend_in_tiles_backward(kCpuTileKernel, gradient, inputs, attended, suffixes);
}

}  // namespace shardwright::ops::context
