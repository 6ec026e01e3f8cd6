#include "ops/products.h"

#include <ATen/ATen.h>

namespace shardwright::ops {
namespace {

/// A look-up, which on the CPU is several times as fast as ATen's conversion.
at::Tensor widened(const at::Tensor& fp8) {
  const at::Tensor every_code = at::arange(256, fp8.options().dtype(at::kInt)).to(at::kByte);
  const at::Tensor meanings = every_code.view(fp8.scalar_type()).to(at::kFloat);
  return meanings.index_select(0, fp8.view(at::kByte).flatten().to(at::kInt)).view(fp8.sizes());
}

}  // namespace

void write_product(at::Tensor total, Write write, const at::Tensor& left, const at::Tensor& right,
                   double scale) {
  const at::ScalarType dtype = total.scalar_type();
  const int keep = write == Write::kAdd ? 1 : 0;  // with 0, `total` is not read
  if (left.is_cuda() && left.scalar_type() != dtype) {
    at::addmm_out(total, total, left, right, dtype, keep, scale);
  } else {
    total.addmm_(left.to(dtype), right.to(dtype), keep, scale);
  }
}

void write_reference_fp8_product(const at::Tensor& total, Write write, const Fp8Product& product) {
  const at::Tensor sums = at::mm(widened(product.left.values), widened(product.right.values).t());
  sums.mul_(product.left.scale * product.right.scale);
  if (product.bias.defined()) sums.add_(product.bias);
  write == Write::kAdd ? total.add_(sums) : total.copy_(sums);
}

}  // namespace shardwright::ops
