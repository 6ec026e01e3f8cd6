#pragma once

#include <ATen/core/Tensor.h>

#include "ops/ops.h"

/// Causal attention of some tokens to those before them, and its gradients. Autograd sees none of
/// it. Tensors are contiguous [tokens, heads, head_dim], and k and v may have fewer heads.
namespace shardwright::ops::context {

/// Sequences of which only the last tokens are queries: the mask is aligned at the bottom right.
struct Suffixes {
  Documents queries;
  Documents keys;
  int64_t window = 0;
};

struct Attended {
  at::Tensor output;
  at::Tensor log_sum_exp;  ///< [heads, queries], in fp32 or wider
};

/// The fastest way that this build has. The gradients may be in a wider dtype than the inputs.
Attended attend_suffixes(const Qkv& inputs, const Suffixes& suffixes);
Qkv attend_suffixes_backward(const at::Tensor& gradient, const Qkv& inputs,
                             const Attended& attended, const Suffixes& suffixes);

/// A fused fp32 attention whose only mask is the causal one, on a square. Its backward is given
/// the result over all of the queries' keys, of which these may be a part.
struct TileKernel {
  Attended (*forward)(const Qkv& inputs, bool causal);
  Qkv (*backward)(const at::Tensor& gradient, const Qkv& inputs, const Attended& attended,
                  bool causal);
};

extern const TileKernel kCpuTileKernel;

/// Covers the mask with rectangles and triangles, and merges their results by log-sum-exp.
Attended attend_in_tiles(const TileKernel& kernel, const Qkv& inputs, const Suffixes& suffixes);
Qkv attend_in_tiles_backward(const TileKernel& kernel, const at::Tensor& gradient,
                             const Qkv& inputs, const Attended& attended, const Suffixes& suffixes);

}  // namespace shardwright::ops::context
