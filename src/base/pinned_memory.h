#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

/// Unfilled host bytes that `device` can copy to and from while it computes. For memory that is
/// kept: torch's own pinned allocator is quicker, but rounds each size up to a power of two.
at::Tensor pinned_bytes(int64_t bytes, c10::Device device);

}  // namespace shardwright
