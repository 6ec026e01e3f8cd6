#include <ATen/ATen.h>

#include "base/pinned_memory.h"

namespace shardwright {

at::Tensor pinned_bytes(int64_t bytes, c10::Device device) {
  return at::empty({bytes}, at::dtype(at::kByte).pinned_memory(!device.is_cpu()));
}

}  // namespace shardwright
