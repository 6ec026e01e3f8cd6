#include "stand_in/aten/substitutes.h"

#include <ATen/ops/convolution.h>

namespace stand_in {
namespace {

void product(const Call& call) {
  const auto real = [&](const char* name) { return call.tensor(name).to(at::kFloat); };
  call.result(0).copy_(real("self").matmul(real("mat2")));
}

void added_product(const Call& call) {
  const auto real = [&](const char* name) { return call.tensor(name).to(at::kFloat); };
  call.result(0).copy_(real("self").addmm(real("mat1"), real("mat2"), call["beta"].toScalar(),
                                          call["alpha"].toScalar()));
}

/// The CPU's takes no integers.
void histogram(const Call& call) {
  call.result(0).copy_(
      call.tensor("self")
          .to(at::kDouble)
          .histc(call["bins"].toInt(), call["min"].toScalar(), call["max"].toScalar()));
}

void convolution(const Call& call) {
  const auto sizes = [&](const char* name) { return call[name].toIntVector(); };
  const at::Tensor x = call.tensor("self");
  const at::Tensor weight = call.tensor("weight");
  call.result(0).copy_(at::convolution(x, weight, call.tensor("bias"), sizes("stride"),
                                       sizes("padding"), sizes("dilation"), /*transposed=*/false,
                                       /*output_padding=*/0, x.size(1) / weight.size(1)));
}

/// The CPU's reads a buffer that CUDA's forward leaves empty.
void log_sigmoid_backward(const Call& call) {
  call.result(0).copy_(call.tensor("self").neg().sigmoid().mul(call.tensor("grad_output")));
}

/// As [rows, width].
at::Tensor norm_rows(const Call& call, const char* name) {
  const auto width = c10::multiply_integers(call["normalized_shape"].toIntVector());
  const at::Tensor x = call.tensor(name);
  if (!x.defined()) return call.tensor("input").new_ones({1, width});
  return x.to(c10::promoteTypes(x.scalar_type(), at::kFloat)).reshape({-1, width});
}

void rms_norm_backward(const Call& call) {
  const at::Tensor inverse_rms = call.tensor("rstd").reshape({-1, 1});
  const at::Tensor normed = norm_rows(call, "input").mul(inverse_rms);
  const at::Tensor gradient = norm_rows(call, "grad_out");
  const at::Tensor weighted = gradient.mul(norm_rows(call, "weight"));
  const at::Tensor of_input =
      weighted.sub(normed.mul(weighted.mul(normed).mean(1, true))).mul(inverse_rms);
  if (call.result(0).defined()) call.result(0).copy_(of_input.view_as(call.result(0)));
  if (call.result(1).defined())
    call.result(1).copy_(gradient.mul(normed).sum(0).view_as(call.result(1)));
}

}  // namespace

const std::map<std::string, Substitute>& substitutes() {
  static const std::map<std::string, Substitute> table{
      {"aten::mm.dtype", product},
      {"aten::mm.dtype_out", product},
      {"aten::bmm.dtype", product},
      {"aten::bmm.dtype_out", product},
      {"aten::addmm.dtype", added_product},
      {"aten::addmm.dtype_out", added_product},
      {"aten::histc", histogram},
      {"aten::_conv_depthwise2d", convolution},
      {"aten::cudnn_convolution", convolution},
      {"aten::log_sigmoid_backward", log_sigmoid_backward},
      {"aten::_fused_rms_norm_backward", rms_norm_backward},
      {"aten::_flash_attention_forward", attention_forward},
      {"aten::_flash_attention_backward", attention_backward},
      {"aten::_scaled_dot_product_flash_attention", attention_forward},
      {"aten::_scaled_dot_product_flash_attention_backward", attention_backward},
      {"aten::_scaled_dot_product_efficient_attention", attention_forward},
      {"aten::_scaled_dot_product_efficient_attention_backward", attention_backward},
      {"aten::_scaled_dot_product_cudnn_attention", attention_forward},
      {"aten::_scaled_dot_product_cudnn_attention_backward", attention_backward},
  };
  return table;
}

}  // namespace stand_in
