// The operators that treat each token by itself: their checks and their place in autograd.

#include <torch/csrc/autograd/custom_function.h>

#include "base/check.h"
#include "ops/expect_tensor.h"
#include "ops/kernels.h"
#include "ops/ops.h"

namespace shardwright::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Returns the norm, and then the sum if there is a residual.
struct AddRmsNorm : torch::autograd::Function<AddRmsNorm> {
  static variable_list forward(AutogradContext* context, const at::Tensor& x,
                               const at::Tensor& weight, const std::optional<at::Tensor>& residual,
                               double eps) {
    const NormResult result =
        kernels_for(x).add_rms_norm(x, residual.value_or(at::Tensor()), weight, eps);
    context->save_for_backward({result.sum, result.inverse_rms, weight});
    context->set_materialize_grads(false);
    if (!residual) return {result.normed};
    return {result.normed, result.sum};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const bool has_residual = gradients.size() == 2;
    const at::Tensor of_sum = has_residual ? gradients[1] : at::Tensor();
    if (!gradients[0].defined()) return {of_sum, {}, of_sum, {}};

    const variable_list saved = context->get_saved_variables();
    const NormGradients result = kernels_for(saved[0]).add_rms_norm_backward(
        {gradients[0], of_sum, saved[0], saved[1], saved[2], context->needs_input_grad(1)});
    return {result.input, result.weight, has_residual ? result.input : at::Tensor(), {}};
  }
};

struct Rope : torch::autograd::Function<Rope> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const RotaryTable& table) {
    context->save_for_backward({table.cos, table.sin});
    return kernels_for(x).rope(x, table, Rotation::kForward);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& gradient = gradients[0];
    return {kernels_for(gradient).rope(gradient, {saved[0], saved[1]}, Rotation::kBackward), {}};
  }
};

struct Swiglu : torch::autograd::Function<Swiglu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate_up) {
    context->save_for_backward({gate_up});
    return kernels_for(gate_up).swiglu(gate_up);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor gate_up = context->get_saved_variables()[0];
    return {kernels_for(gate_up).swiglu_backward(gradients[0], gate_up)};
  }
};

}  // namespace

Normed add_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                    double eps) {
  expect_tensor("add_rms_norm: the weight", weight, {x.size(-1)}, x.options());
  if (!residual.defined())
    return {AddRmsNorm::apply(x, weight, std::optional<at::Tensor>(), eps)[0], x};

  expect_tensor("add_rms_norm: the residual", residual, x.sizes(), x.options());
  const variable_list outputs = AddRmsNorm::apply(x, weight, std::optional(residual), eps);
  return {outputs[0], outputs[1]};
}

at::Tensor rope(const at::Tensor& x, const RotaryTable& table) {
  if (x.dim() != 3 || x.size(2) % 2 != 0) {
    fail("rope: x must be [tokens, heads, an even head_dim], but is {}", x.sizes());
  }
  for (const at::Tensor& part : {table.cos, table.sin}) {
    expect_tensor("rope: the table", part, {x.size(0), x.size(2) / 2},
                  x.options().dtype(at::kFloat));
  }
  return Rope::apply(x, table);
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  if (gate_up.dim() != 2 || gate_up.size(1) % 2 != 0) {
    fail("swiglu: gate_up must be [tokens, 2 * width], but is {}", gate_up.sizes());
  }
  return Swiglu::apply(gate_up);
}

}  // namespace shardwright::ops
