#pragma once

#include <ATen/core/Tensor.h>

/// A tensor's largest magnitude, as an fp32 scalar on its device; NaN if it holds one.
///
/// A kernel that finds it on the way notes it on the tensor itself, since a gradient has no other
/// road from one autograd node to the next. The note holds for that very tensor until it is
/// changed, so a gradient that autograd has added to is measured again.
namespace shardwright::ops {

/// Returns `x`, with the note if `amax` is defined.
at::Tensor with_amax(at::Tensor x, const at::Tensor& amax);

/// Undefined if there is no note that still holds.
at::Tensor noted_amax(const at::Tensor& x);

/// From the note, or else by a pass over `x`.
at::Tensor amax_of(const at::Tensor& x);

}  // namespace shardwright::ops
