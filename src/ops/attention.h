#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "ops/ops.h"
#include "ops/tuner.h"

/// The ways to compute `attention`. ATen differentiates them all.
namespace shardwright::ops {

struct AttentionCall {
  Qkv inputs;
  const Documents& documents;
  int64_t window;  ///< 0, or shorter than the longest document
};

struct AttentionKernel {
  AttentionBackend backend;
  at::Tensor (*run)(const AttentionCall& call);
};

std::string_view name_of(AttentionBackend backend);

/// ATen's scaled dot product, a document at a time, for any device and dtype.
at::Tensor reference_attention(const AttentionCall& call);

/// The kernels of this build that suit the call, the likely fastest first; never none. One that can
/// take the call but is no candidate for it is listed only if it is the `backend` asked for.
std::vector<AttentionKernel> attention_kernels(const AttentionCall& call, AttentionBackend backend);

/// Those of them that are not the reference.
std::vector<AttentionKernel> fused_attention_kernels(const AttentionCall& call,
                                                     AttentionBackend backend);

/// The output and the inputs' gradients, on a graph of their own.
std::vector<at::Tensor> run_both_ways(const AttentionKernel& kernel, const AttentionCall& call);

/// Forward and backward count together even if this call needs no gradient, so that a layer that
/// is run again meets the same kernel.
const AttentionKernel& fastest_kernel(Tuner& tuner, const AttentionCall& call,
                                      std::span<const AttentionKernel> kernels);

inline bool equally_long(const Documents& documents) {
  return !documents.is_bounded &&
         std::ranges::adjacent_find(documents.lengths, std::not_equal_to()) ==
             documents.lengths.end();
}

/// cuDNN builds a plan for each new shape, which takes far longer than running it. Equal lengths of
/// whole tiles recur; the length of a single row of data seldom does.
inline bool likely_recurs(const Documents& documents) {
  return documents.lengths.front() % 128 == 0 && equally_long(documents);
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
