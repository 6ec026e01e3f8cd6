#include "optim/adamw_update_kernels.h"

namespace shardwright::adamw {

const Kernels& kernels_for(at::Device device) {
  return device.is_cpu() ? cpu_kernels() : reference_kernels();
}

}  // namespace shardwright::adamw
