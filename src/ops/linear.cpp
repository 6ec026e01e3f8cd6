#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "base/check.h"
#include "ops/expect_tensor.h"
#include "ops/ops.h"

namespace shardwright::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool lie_end_to_end(at::TensorList parts) {
  const auto* next = static_cast<const std::byte*>(parts.front().const_data_ptr());
  for (const at::Tensor& part : parts) {
    if (!part.is_contiguous() || part.const_data_ptr() != next) return false;
    next += part.nbytes();
  }
  return next != nullptr;
}

/// The parts stacked by rows. The result may borrow their memory, so it must not be kept.
at::Tensor stacked(at::TensorList parts) {
  const at::Tensor& first = parts.front();
  if (parts.size() == 1) return first;
  if (!lie_end_to_end(parts)) return at::cat(parts);

  at::DimVector shape(first.sizes());
  for (const at::Tensor& part : parts.slice(1)) shape[0] += part.size(0);
  // Each part has a storage of its own, so no view of one can span them all.
  return at::for_blob(const_cast<void*>(first.const_data_ptr()), shape)
      .options(first.options())
      .target_device(first.device())
      .make_tensor();
}

/// Appends a gradient for each weight, or each bias, to those of the inputs before them. Adjacent
/// parts that need one share a call of `reduce` on their columns of `gradient`.
template <typename Reduce>
void append_gradients(const AutogradContext& context, at::TensorList weights,
                      const at::Tensor& gradient, const Reduce& reduce, variable_list& result) {
  int64_t column = 0;
  for (size_t part = 0; part < weights.size();) {
    at::DimVector rows;
    while (part < weights.size() && context.needs_input_grad(result.size() + rows.size())) {
      rows.push_back(weights[part++].size(0));
    }
    if (rows.empty()) {
      column += weights[part++].size(0);
      result.emplace_back();
      continue;
    }
    const int64_t count = c10::sum_integers(rows);
    at::Tensor joint = reduce(gradient.narrow(1, column, count));
    column += count;
    if (rows.size() == 1) {
      result.push_back(std::move(joint));
    } else {
      // These slices have separate version counters, as separate gradients would.
      std::ranges::move(joint.unsafe_split_with_sizes(rows), std::back_inserter(result));
    }
  }
}

struct Linear : torch::autograd::Function<Linear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, at::TensorList weights,
                            at::TensorList biases) {
    variable_list saved = weights.vec();
    const bool trains = std::ranges::any_of(weights, &at::Tensor::requires_grad);
    saved.push_back(trains ? x : at::Tensor());
    context->save_for_backward(std::move(saved));
    context->saved_data["has_biases"] = !biases.empty();

    const at::Tensor transposed = stacked(weights).t();
    return biases.empty() ? at::mm(x, transposed) : at::addmm(stacked(biases), x, transposed);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::TensorList weights(saved.data(), saved.size() - 1);
    const at::Tensor& x = saved.back();
    const at::Tensor& gradient = gradients[0];

    variable_list result(1);
    if (context->needs_input_grad(0)) result[0] = at::mm(gradient, stacked(weights));
    const auto of_weights = [&](const at::Tensor& columns) { return at::mm(columns.t(), x); };
    append_gradients(*context, weights, gradient, of_weights, result);
    if (context->saved_data["has_biases"].toBool()) {
      const auto of_biases = [](const at::Tensor& columns) { return columns.sum(0); };
      append_gradients(*context, weights, gradient, of_biases, result);
    }
    return result;
  }
};

}  // namespace

at::Tensor linear(const at::Tensor& x, at::TensorList weights, at::TensorList biases) {
  if (x.dim() != 2) fail("linear: x must be [tokens, in], but is {}", x.sizes());
  if (weights.empty() || (!biases.empty() && biases.size() != weights.size())) {
    fail("linear: needs weights, with no bias or one each, but has {} weights and {} biases",
         weights.size(), biases.size());
  }
  for (size_t part = 0; part < weights.size(); ++part) {
    const int64_t rows = weights[part].size(0);
    expect_tensor("linear: a weight", weights[part], {rows, x.size(1)}, x.options());
    if (!biases.empty()) expect_tensor("linear: a bias", biases[part], {rows}, x.options());
  }
  return Linear::apply(x, weights, biases);
}

}  // namespace shardwright::ops
