#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/check.h"
#include "ops/expect_tensor.h"
#include "ops/kernels.h"
#include "ops/ops.h"
#include "shardwright/shard/gradient_sink.h"

namespace shardwright::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// With a sink, backward touches only the tokens' rows, and makes no tensor of the table's size.
struct Embedding : torch::autograd::Function<Embedding> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& table,
                            const at::Tensor& tokens, int64_t padding) {
    context->save_for_backward({table, tokens});
    context->saved_data["padding"] = padding;
    return table.index_select(0, tokens);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& table = saved[0];
    const at::Tensor& gradient = gradients[0];
    const std::optional<GradientSink> sink = claim_gradient({table});
    const at::Tensor total = sink ? sink->total : at::empty(table.sizes(), table.options());
    if (!sink || sink->overwrite) total.zero_();
    kernels_for(gradient).add_rows(total, saved[1], gradient,
                                   context->saved_data["padding"].toInt());
    return {sink ? at::Tensor() : total, {}, {}};
  }
};

}  // namespace

at::Tensor embedding(const at::Tensor& table, const at::Tensor& tokens, int64_t padding) {
  if (table.dim() != 2) fail("embedding: the table must be a matrix, but is {}", table.sizes());
  expect_tensor("embedding: the tokens", tokens, {tokens.numel()},
                table.options().dtype(at::kLong));
  return Embedding::apply(table, tokens, padding);
}

}  // namespace shardwright::ops
