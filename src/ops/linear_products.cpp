#include "ops/linear_products.h"

#include <ATen/ATen.h>

#include "ops/amax.h"
#include "ops/kernels.h"

namespace shardwright::ops {
namespace {

constexpr at::ScalarType kValueFormat = at::kFloat8_e4m3fn;
/// The gradients of a batch's tokens differ by more powers of two than e4m3 spans.
constexpr at::ScalarType kGradientFormat = at::kFloat8_e5m2;

/// The places in Fp8Products' kept tensors. Either of the last two pairs may be undefined.
enum Kept : uint8_t { kWeightAmax, kX, kXAmax, kTransposedX, kXScale, kKeptCount };

Fp8Cast cast(const at::Tensor& x, const at::Tensor& amax, const Fp8Request& request) {
  return kernels_for(x).cast_to_fp8(x, amax, request);
}

Fp8Matrix cast_transposed(const at::Tensor& x, const at::Tensor& amax) {
  return cast(x, amax, {.format = kValueFormat, .transposed = true}).transposed;
}

at::Tensor new_product(const Fp8Product& product) {
  const at::Tensor& left = product.left.values;
  at::Tensor result =
      at::empty({left.size(0), product.right.values.size(0)}, left.options().dtype(at::kBFloat16));
  write_fp8_product(result, Write::kReplace, product);
  return result;
}

}  // namespace

LinearForward PlainProducts::forward(const at::Tensor& x, const at::Tensor& weight,
                                     const at::Tensor& bias, KeptInput kept) {
  return {bias.defined() ? at::addmm(bias, x, weight.t()) : at::mm(x, weight.t()),
          {kept == KeptInput::kNothing ? at::Tensor() : x}};
}

PlainProducts::PlainProducts(at::Tensor gradient, at::TensorList kept,
                             bool /*needs_input_gradient*/)
    : gradient_(std::move(gradient)), x_(kept[0]) {}

at::Tensor PlainProducts::input_gradient(const at::Tensor& weight) const {
  return at::mm(gradient_, weight);
}

void PlainProducts::write_weight_gradient(const at::Tensor& total, Write write,
                                          RowRange rows) const {
  write_product(total, write, gradient_.slice(1, rows.begin, rows.end).t(), x_);
}

LinearForward Fp8Products::forward(const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& bias, KeptInput kept) {
  const at::Tensor x_amax = amax_of(x);
  const at::Tensor weight_amax = amax_of(weight);
  const Fp8Cast of_x =
      cast(x, x_amax,
           {.format = kValueFormat, .plain = true, .transposed = kept == KeptInput::kSmallestForm});
  const Fp8Cast of_weight = cast(weight, weight_amax, {.format = kValueFormat, .plain = true});

  LinearForward result{new_product({of_x.plain, of_weight.plain, bias, /*fast_sums=*/true}),
                       std::vector<at::Tensor>(kKeptCount)};
  result.kept[kWeightAmax] = weight_amax;
  if (kept == KeptInput::kItself) {
    result.kept[kX] = x;
    result.kept[kXAmax] = x_amax;
  } else if (kept == KeptInput::kSmallestForm) {
    result.kept[kTransposedX] = of_x.transposed.values;
    result.kept[kXScale] = of_x.transposed.scale;
  }
  return result;
}

Fp8Products::Fp8Products(const at::Tensor& gradient, at::TensorList kept, bool needs_input_gradient)
    : weight_amax_(kept[kWeightAmax]),
      transposed_x_(kept[kX].defined() ? cast_transposed(kept[kX], kept[kXAmax])
                                       : Fp8Matrix{kept[kTransposedX], kept[kXScale]}) {
  Fp8Cast both = cast(gradient, amax_of(gradient),
                      {kGradientFormat, needs_input_gradient, transposed_x_.values.defined()});
  gradient_ = std::move(both.plain);
  transposed_gradient_ = std::move(both.transposed);
}

at::Tensor Fp8Products::input_gradient(const at::Tensor& weight) const {
  return new_product({gradient_, cast_transposed(weight, weight_amax_)});
}

void Fp8Products::write_weight_gradient(const at::Tensor& total, Write write, RowRange rows) const {
  const Fp8Matrix part{transposed_gradient_.values.slice(0, rows.begin, rows.end),
                       transposed_gradient_.scale};
  write_fp8_product(total, write, {part, transposed_x_});
}

}  // namespace shardwright::ops
