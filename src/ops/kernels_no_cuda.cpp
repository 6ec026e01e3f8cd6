#include "ops/kernels.h"

namespace shardwright::ops {

const Kernels& kernels_for(const at::Tensor& /*x*/) {
  return reference_kernels();
}

}  // namespace shardwright::ops
