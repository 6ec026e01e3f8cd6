#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>

namespace shardwright {

/// Unfilled host bytes that `device` can copy to and from while it computes. For memory that is
/// kept: torch's own pinned allocator is quicker, but rounds each size up to a power of two.
at::Tensor pinned_bytes(int64_t bytes, c10::Device device);

/// Zeros on `device`, or with `on_host` pinned for it.
inline at::Tensor zeroed_bytes(int64_t bytes, c10::Device device, bool on_host) {
  return on_host ? pinned_bytes(bytes, device).zero_()
                 : at::zeros({bytes}, at::device(device).dtype(at::kByte));
}

}  // namespace shardwright
