#include "ops/cuda/fused_kernels.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include "ops/cuda/launchers.h"

namespace shardwright::ops {
namespace {

/// An input of a kernel. Holds a copy if the tensor's tokens are not each contiguous.
class Input {
 public:
  explicit Input(const at::Tensor& tensor)
      : tensor_(!tensor.defined() || has_contiguous_tokens(tensor) ? tensor : tensor.contiguous()) {
  }

  cuda::Strided strided() const {
    if (!tensor_.defined()) return {nullptr, 0};
    return {tensor_.const_data_ptr(), tensor_.dim() > 1 ? tensor_.stride(0) : 0};
  }

 private:
  static bool has_contiguous_tokens(const at::Tensor& tensor) {
    return tensor.is_contiguous() || (tensor.dim() > 1 && tensor.select(0, 0).is_contiguous());
  }

  at::Tensor tensor_;
};

cuda::Shape shape_of(const at::Tensor& x) {
  const int64_t tokens = x.dim() > 1 ? x.size(0) : 1;
  return {tokens, x.numel() / (tokens * x.size(-1)), x.size(-1)};
}

at::Tensor contiguous_like(const at::Tensor& x) {
  return at::empty(x.sizes(), x.options());
}

}  // namespace

cuda::Launch FusedKernels::launch_for(const at::Tensor& x) const {
  return {x.scalar_type() == at::kFloat ? cuda::Dtype::kFloat : cuda::Dtype::kBFloat16,
          current_stream_()};
}

NormResult FusedKernels::add_rms_norm(const at::Tensor& x, const at::Tensor& residual,
                                      const at::Tensor& weight, double eps) const {
  const c10::DeviceGuard guard(x.device());
  const cuda::Shape shape = shape_of(x);
  const Input input(x);
  const Input added(residual);
  const at::Tensor scale = weight.contiguous();
  NormResult result{contiguous_like(x), residual.defined() ? contiguous_like(x) : x,
                    at::empty({shape.tokens * shape.heads}, x.options().dtype(at::kFloat))};
  cuda::add_rms_norm({.shape = shape,
                      .x = input.strided(),
                      .residual = added.strided(),
                      .weight = scale.const_data_ptr(),
                      .eps = static_cast<float>(eps),
                      .normed = result.normed.mutable_data_ptr(),
                      .sum = residual.defined() ? result.sum.mutable_data_ptr() : nullptr,
                      .inverse_rms = result.inverse_rms.mutable_data_ptr<float>()},
                     launch_for(x));
  return result;
}

NormGradients FusedKernels::add_rms_norm_backward(const NormBackward& saved) const {
  const c10::DeviceGuard guard(saved.sum.device());
  const cuda::Launch launch = launch_for(saved.sum);
  const Input normed_gradient(saved.normed_gradient);
  const Input sum_gradient(saved.sum_gradient);
  const Input sum(saved.sum);
  const at::Tensor weight = saved.weight.contiguous();
  NormGradients result{contiguous_like(saved.sum), {}};
  cuda::NormBackwardArguments arguments{.shape = shape_of(saved.sum),
                                        .normed_gradient = normed_gradient.strided(),
                                        .sum_gradient = sum_gradient.strided(),
                                        .sum = sum.strided(),
                                        .weight = weight.const_data_ptr(),
                                        .inverse_rms = saved.inverse_rms.const_data_ptr<float>(),
                                        .input_gradient = result.input.mutable_data_ptr(),
                                        .weight_partials = nullptr};
  at::Tensor partials;
  if (saved.needs_weight_gradient) {
    partials = at::empty({cuda::count_norm_partials(arguments, launch.dtype), weight.numel()},
                         saved.inverse_rms.options());
    arguments.weight_partials = partials.mutable_data_ptr<float>();
  }
  cuda::add_rms_norm_backward(arguments, launch);
  if (partials.defined()) result.weight = partials.sum(0).to(weight.scalar_type());
  return result;
}

at::Tensor FusedKernels::rope(const at::Tensor& x, const RotaryTable& table,
                              Rotation rotation) const {
  const c10::DeviceGuard guard(x.device());
  const Input input(x);
  const at::Tensor cos = table.cos.contiguous();
  const at::Tensor sin = table.sin.contiguous();
  at::Tensor rotated = contiguous_like(x);
  cuda::rope(
      {shape_of(x), input.strided(), cos.const_data_ptr<float>(), sin.const_data_ptr<float>(),
       rotation == Rotation::kForward ? 1.0F : -1.0F, rotated.mutable_data_ptr()},
      launch_for(x));
  return rotated;
}

at::Tensor FusedKernels::swiglu(const at::Tensor& gate_up) const {
  const c10::DeviceGuard guard(gate_up.device());
  const Input input(gate_up);
  at::Tensor result = at::empty({gate_up.size(0), gate_up.size(1) / 2}, gate_up.options());
  cuda::swiglu({result.size(0), result.size(1), input.strided(), {}, result.mutable_data_ptr()},
               launch_for(gate_up));
  return result;
}

at::Tensor FusedKernels::swiglu_backward(const at::Tensor& gradient,
                                         const at::Tensor& gate_up) const {
  const c10::DeviceGuard guard(gate_up.device());
  const Input input(gate_up);
  const Input incoming(gradient);
  at::Tensor result = contiguous_like(gate_up);
  cuda::swiglu_backward({gradient.size(0), gradient.size(1), input.strided(), incoming.strided(),
                         result.mutable_data_ptr()},
                        launch_for(gate_up));
  return result;
}

RowLosses FusedKernels::cross_entropy(const at::Tensor& logits, const at::Tensor& labels,
                                      bool leave_gradient) const {
  const c10::DeviceGuard guard(logits.device());
  const int64_t rows = logits.size(0);
  const at::Tensor targets = labels.contiguous();
  RowLosses result{at::empty({rows}, logits.options().dtype(at::kFloat)), contiguous_like(labels)};
  cuda::cross_entropy({.rows = rows,
                       .vocabulary = c10::checked_convert<int>(logits.size(1), "int"),
                       .logits = logits.mutable_data_ptr(),
                       .labels = targets.const_data_ptr<int64_t>(),
                       .leave_gradient = leave_gradient,
                       .losses = result.losses.mutable_data_ptr<float>(),
                       .predicted = result.predicted.mutable_data_ptr<int64_t>()},
                      launch_for(logits));
  return result;
}

}  // namespace shardwright::ops
