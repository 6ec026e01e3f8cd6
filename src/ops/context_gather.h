#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "ops/context_kernels.h"
#include "ops/context_layout.h"
#include "ops/context_route.h"

namespace shardwright::ops::context {

/// For one window, how a rank gets the keys and values that its team's tokens attend to, and no
/// others, from the ranks that have the same heads in the other teams.
class KeyGather : public torch::CustomClassHolder {
 public:
  /// `counterparts` has a peer for each of `shares`, and no counts yet.
  KeyGather(Route counterparts, const std::vector<Share>& shares, int team, int64_t window,
            at::Device device);

  /// Both take and give the team's tokens. Each gathers anew, so that between the two a rank
  /// keeps nothing of the other teams.
  Attended forward(const Qkv& inputs) const;
  Qkv backward(const at::Tensor& gradient, const Qkv& inputs, const Attended& attended) const;

 private:
  struct Call {
    Suffixes suffixes;
    at::Tensor key_rows;  ///< where its keys lie among the gathered rows
    int64_t first_query = 0;
    int64_t queries = 0;

    at::Tensor part(const at::Tensor& x, int64_t dim = 0) const;
    Qkv inputs(const at::Tensor& q, const at::Tensor& gathered) const;
  };

  void plan_sends(const std::vector<Share>& shares, int team, int64_t window, at::Device device);
  /// For each token of the batch that is gathered, its row.
  std::vector<int64_t> plan_receives(const std::vector<Share>& shares, int team, int64_t window);

  /// [rows, 2, kv_heads, head_dim], with the keys first.
  at::Tensor gather(const Qkv& inputs) const;
  at::Tensor sum_at_owners(const at::Tensor& gradients, int64_t own_tokens) const;

  Route route_;
  at::Tensor sent_rows_;
  std::vector<Call> calls_;
};

/// KeyGather::forward's output, differentiable.
at::Tensor gathered_attention(const Qkv& inputs, const c10::intrusive_ptr<KeyGather>& gather);

}  // namespace shardwright::ops::context
