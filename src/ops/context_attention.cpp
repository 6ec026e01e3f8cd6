#include "ops/context_attention.h"

#include <ATen/ATen.h>

#include <numeric>

#include "base/check.h"

namespace shardwright::ops {

struct ContextSplit::Plan {
  Documents documents;
  std::vector<int64_t> own_tokens;
};

ContextSplit::ContextSplit(const Group& group, std::vector<int64_t> document_lengths,
                           AttentionShape /*shape*/, at::Device device) {
  if (group.size() > 1) fail("context-parallel attention needs a group of one");
  if (document_lengths.empty()) {
    plan_ = std::make_shared<const Plan>(Plan{Documents({1}, device), {kPadding}});
    return;
  }
  std::vector<int64_t> tokens(c10::sum_integers(document_lengths));
  std::iota(tokens.begin(), tokens.end(), 0);
  plan_ = std::make_shared<const Plan>(
      Plan{Documents(std::move(document_lengths), device), std::move(tokens)});
}

const std::vector<int64_t>& ContextSplit::own_tokens() const {
  return plan_->own_tokens;
}

at::Tensor ContextSplit::attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                   int64_t window) const {
  return ops::attention(q, k, v, plan_->documents, window);
}

}  // namespace shardwright::ops
