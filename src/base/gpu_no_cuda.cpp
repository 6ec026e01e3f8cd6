#include "base/gpu.h"

namespace shardwright {

Gpu describe_gpu(int /*index*/) {
  return {};
}

void check_kernels_exist(int /*index*/) {}

}  // namespace shardwright
