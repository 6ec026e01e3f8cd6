#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "ops/kernels.h"

namespace shardwright::ops {
namespace {

/// `x` in at least fp32; `x` itself if it is that wide.
at::Tensor widened(const at::Tensor& x) {
  return x.to(at::toOpMathType(x.scalar_type()));
}

class ReferenceKernels final : public Kernels {
 public:
  NormResult add_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                          double eps) const override {
    const at::Tensor sum = residual.defined() ? x + residual : x;
    const at::Tensor wide = widened(sum);
    at::Tensor scratch = wide * wide;
    const at::Tensor inverse_rms = scratch.mean(-1, /*keepdim=*/true).add_(eps).rsqrt_();
    // As in transformers, the unit vector is rounded before it meets the weight.
    const at::Tensor unit = at::mul_out(scratch, wide, inverse_rms).to(x.scalar_type());
    return {unit.mul_(weight), sum, inverse_rms};
  }

  NormGradients add_rms_norm_backward(const NormBackward& saved) const override {
    const int64_t width = saved.weight.numel();
    const at::ScalarType dtype = saved.sum.scalar_type();
    const at::Tensor gradient = widened(saved.normed_gradient);
    const at::Tensor weight = widened(saved.weight);
    const at::Tensor unit = saved.sum * saved.inverse_rms;
    at::Tensor scratch = gradient * unit;

    NormGradients result;
    if (saved.needs_weight_gradient) result.weight = scratch.reshape({-1, width}).sum(0).to(dtype);
    const at::Tensor along_unit = at::matmul(scratch, weight).unsqueeze_(-1);
    at::mul_out(scratch, gradient, weight);
    scratch.addcmul_(unit, along_unit, -1.0 / static_cast<double>(width)).mul_(saved.inverse_rms);
    if (saved.sum_gradient.defined()) scratch.add_(saved.sum_gradient);
    result.input = scratch.to(dtype);
    return result;
  }

  at::Tensor rope(const at::Tensor& x, const RotaryTable& table, Rotation rotation) const override {
    const int64_t tokens = x.size(0);
    const int64_t half = x.size(2) / 2;
    const int sign = static_cast<int>(rotation);
    const at::Tensor pairs = widened(x).unflatten(2, {2, half});
    const at::Tensor sin = table.sin.unsqueeze(1);
    const at::Tensor rotated = pairs * table.cos.view({tokens, 1, 1, half});
    rotated.select(2, 0).addcmul_(pairs.select(2, 1), sin, -sign);
    rotated.select(2, 1).addcmul_(pairs.select(2, 0), sin, sign);
    return rotated.flatten(2).to(x.scalar_type());
  }

  at::Tensor swiglu(const at::Tensor& gate_up) const override {
    const int64_t width = gate_up.size(1) / 2;
    return at::silu(gate_up.narrow(1, 0, width)).mul_(gate_up.narrow(1, width, width));
  }

  at::Tensor swiglu_backward(const at::Tensor& gradient, const at::Tensor& gate_up) const override {
    const int64_t width = gate_up.size(1) / 2;
    const at::Tensor gate = gate_up.narrow(1, 0, width);
    at::Tensor result = at::empty(gate_up.sizes(), gate_up.options());
    at::Tensor of_gate = result.narrow(1, 0, width);
    at::Tensor of_up = result.narrow(1, width, width);
    at::mul_out(of_gate, gradient, gate_up.narrow(1, width, width));
    at::silu_backward_out(of_gate, of_gate, gate);
    at::silu_out(of_up, gate).mul_(gradient);
    return result;
  }

  RowLosses cross_entropy(const at::Tensor& logits, const at::Tensor& labels,
                          bool leave_gradient) const override {
    const at::Tensor wide = widened(logits);
    const at::Tensor columns = labels.unsqueeze(1);
    const auto [largest, predicted] = wide.max(1, /*keepdim=*/true);
    const at::Tensor at_label = wide.sub_(largest).gather(1, columns);
    const at::Tensor total = wide.exp_().sum(1, /*keepdim=*/true);
    if (leave_gradient) {
      wide.div_(total).scatter_add_(1, columns, at::full_like(at_label, -1));
      if (!wide.is_same(logits)) logits.copy_(wide);
    }
    return {total.log().sub_(at_label).squeeze(1), predicted.squeeze(1)};
  }
};

}  // namespace

const Kernels& reference_kernels() {
  static const ReferenceKernels kernels;
  return kernels;
}

}  // namespace shardwright::ops
