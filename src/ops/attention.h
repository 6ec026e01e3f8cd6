#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>

#include "ops/ops.h"

/// The ways to compute `attention`. ATen differentiates them all. Here a `window` above 0 is
/// shorter than the longest document.
namespace shardwright::ops {

/// ATen's scaled dot product, a document at a time, for any device and dtype.
at::Tensor reference_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                               const Documents& documents, int64_t window);

/// The fastest way that this build has for these arguments.
at::Tensor fastest_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const Documents& documents, int64_t window);

inline bool equally_long(const Documents& documents) {
  return std::ranges::adjacent_find(documents.lengths, std::not_equal_to()) ==
         documents.lengths.end();
}

/// Views [documents * length, heads, head_dim] as [documents, heads, length, head_dim].
inline at::Tensor as_batch(const at::Tensor& x, int64_t length) {
  return x.view({-1, length, x.size(1), x.size(2)}).transpose(1, 2);
}

/// The inverse of `as_batch`.
inline at::Tensor as_tokens(const at::Tensor& batch) {
  return batch.transpose(1, 2).flatten(0, 1);
}

}  // namespace shardwright::ops
