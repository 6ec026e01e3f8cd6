#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "base/check.h"

namespace shardwright::ops {

/// Throws unless `tensor` has this shape, and the dtype and device of `options`. Kernels read raw
/// memory, so nothing may be broadcast or promoted on the way to them.
inline void expect_tensor(std::string_view name, const at::Tensor& tensor, at::IntArrayRef shape,
                          const at::TensorOptions& options) {
  if (!tensor.defined()) fail("{} is undefined", name);
  if (tensor.sizes() == shape && tensor.dtype() == options.dtype() &&
      tensor.device() == options.device()) {
    return;
  }
  fail("{} must be {} {} on {}, but is {} {} on {}", name,
       c10::toString(options.dtype().toScalarType()), shape, options.device().str(),
       c10::toString(tensor.scalar_type()), tensor.sizes(), tensor.device().str());
}

}  // namespace shardwright::ops
