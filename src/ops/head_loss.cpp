#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "base/check.h"
#include "ops/expect_tensor.h"
#include "ops/kernels.h"
#include "ops/ops.h"
#include "shardwright/base/rows.h"

namespace shardwright::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Request {
  at::Tensor labels;
  double scale = 1;
  int64_t chunk_rows = 1;
  bool hidden_gradient = false;
  bool weight_gradient = false;
};

/// Every chunk costs a pass over the weight and its gradient, so chunks are as large as a budget
/// of logits allows, about equal, and whole tiles of a matrix product.
int64_t choose_chunk_rows(int64_t targets, const at::Tensor& weight) {
  constexpr int64_t kTileRows = 256;
  const int64_t most_logits = int64_t{1} << (weight.is_cpu() ? 24 : 29);
  const int64_t chunks = std::max<int64_t>(ceil_div(targets * weight.size(0), most_logits), 1);
  return std::max<int64_t>(ceil_div(targets, chunks * kTileRows), 1) * kTileRows;
}

/// total = keep * total + scale * left @ right, where `total` may be wider than the factors. With
/// `keep` 0 it is not read.
void add_product(at::Tensor& total, const at::Tensor& left, const at::Tensor& right, double keep,
                 double scale) {
  const at::ScalarType dtype = total.scalar_type();
  if (left.is_cuda() && left.scalar_type() != dtype) {
    at::addmm_out(total, total, left, right, dtype, keep, scale);
  } else {
    total.addmm_(left.to(dtype), right.to(dtype), keep, scale);
  }
}

/// A single product sums in fp32 by itself; only a sum of several needs a wide buffer.
at::Tensor new_weight_gradient(const at::Tensor& weight, int64_t chunks) {
  if (chunks == 0) return at::zeros(weight.sizes(), weight.options());
  const at::ScalarType dtype = weight.scalar_type();
  return at::empty(weight.sizes(),
                   weight.options().dtype(chunks == 1 ? dtype : at::toOpMathType(dtype)));
}

/// gradient * factor as `dtype`, in at most one pass. Only the CPU can see a factor of 1 for free.
at::Tensor scaled(const at::Tensor& gradient, const at::Tensor& factor, at::ScalarType dtype) {
  if (!gradient.defined()) return {};
  if (factor.is_cpu() && factor.item<double>() == 1) return gradient.to(dtype);
  at::Tensor result = at::empty(gradient.sizes(), gradient.options().dtype(dtype));
  return at::mul_out(result, gradient, factor);
}

/// Forward makes the gradients too, while each chunk's logits exist; backward only scales them.
struct ChunkedHeadLoss : torch::autograd::Function<ChunkedHeadLoss> {
  static variable_list forward(AutogradContext* context, const at::Tensor& hidden,
                               const at::Tensor& weight, const Request& request) {
    const int64_t targets = hidden.size(0);
    at::Tensor of_hidden;
    at::Tensor of_weight;
    if (request.hidden_gradient) of_hidden = at::empty(hidden.sizes(), hidden.options());
    if (request.weight_gradient) {
      of_weight = new_weight_gradient(weight, ceil_div(targets, request.chunk_rows));
    }
    const at::Tensor loss = at::zeros({}, hidden.options().dtype(at::kFloat));
    const at::Tensor correct = at::zeros({}, request.labels.options());

    for (int64_t begin = 0; begin < targets; begin += request.chunk_rows) {
      const int64_t count = std::min(request.chunk_rows, targets - begin);
      const at::Tensor rows = hidden.narrow(0, begin, count);
      const at::Tensor labels = request.labels.narrow(0, begin, count);
      const at::Tensor logits = at::mm(rows, weight.t());
      const RowLosses result = kernels_for(logits).cross_entropy(
          logits, labels, request.hidden_gradient || request.weight_gradient);
      loss.add_(result.losses.sum(), request.scale);
      correct.add_(result.predicted.eq(labels).sum());
      if (of_hidden.defined()) {
        of_hidden.narrow(0, begin, count).addmm_(logits, weight, 0, request.scale);
      }
      if (of_weight.defined()) {
        add_product(of_weight, logits.t(), rows, begin == 0 ? 0 : 1, request.scale);
      }
    }
    context->save_for_backward({of_hidden, of_weight});
    context->saved_data["dtype"] = weight.scalar_type();
    context->mark_non_differentiable({correct});
    return {loss, correct};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::ScalarType dtype = context->saved_data["dtype"].toScalarType();
    return {scaled(saved[0], gradients[0], dtype), scaled(saved[1], gradients[0], dtype), {}};
  }
};

}  // namespace

HeadLoss head_loss(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& labels,
                   double scale, int64_t chunk_rows) {
  if (hidden.dim() != 2)
    fail("head_loss: hidden must be [targets, width], but is {}", hidden.sizes());
  if (chunk_rows < 0) fail("head_loss: chunk_rows must be 0 or more, but is {}", chunk_rows);
  const int64_t targets = hidden.size(0);
  expect_tensor("head_loss: the weight", weight, {weight.size(0), hidden.size(1)},
                hidden.options());
  expect_tensor("head_loss: the labels", labels, {targets}, hidden.options().dtype(at::kLong));

  const bool records = at::GradMode::is_enabled();
  const Request request{labels, scale,
                        chunk_rows > 0 ? chunk_rows : choose_chunk_rows(targets, weight),
                        records && hidden.requires_grad(), records && weight.requires_grad()};
  const variable_list outputs = ChunkedHeadLoss::apply(hidden, weight, request);
  return {outputs[0], outputs[1]};
}

}  // namespace shardwright::ops
