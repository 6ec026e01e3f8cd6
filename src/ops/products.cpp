#include "ops/products.h"

#include <ATen/ATen.h>

namespace shardwright::ops {
namespace {

/// A look-up, which on the CPU is several times as fast as ATen's conversion.
at::Tensor from_fp8(const at::Tensor& fp8) {
  const at::Tensor every_code = at::arange(256, fp8.options().dtype(at::kInt)).to(at::kByte);
  const at::Tensor meanings = every_code.view(fp8.scalar_type()).to(at::kFloat);
  return meanings.index_select(0, fp8.view(at::kByte).flatten().to(at::kInt)).view(fp8.sizes());
}

}  // namespace

void write_aten_product(at::Tensor total, Write write, const Product& product) {
  const at::Tensor& left = product.left;
  const at::ScalarType dtype = total.scalar_type();
  const int keep = write == Write::kAdd ? 1 : 0;  // with 0, `total` is not read
  if (product.bias.defined()) {
    at::addmm_out(total, product.bias, left, product.right, 1, product.scale);
  } else if (left.is_cuda() && left.element_size() < total.element_size() && dtype == at::kFloat) {
    at::addmm_out(total, total, left, product.right, dtype, keep, product.scale);
  } else if (keep == 0 && product.scale == 1) {
    at::mm_out(total, left.to(dtype), product.right.to(dtype));
  } else {
    total.addmm_(left.to(dtype), product.right.to(dtype), keep, product.scale);
  }
}

void write_product(const at::Tensor& total, Write write, const Product& product) {
  product.tuned ? write_tuned_product(total, write, product)
                : write_aten_product(total, write, product);
}

at::Tensor new_product(const Product& product) {
  at::Tensor result =
      at::empty({product.left.size(0), product.right.size(1)}, product.left.options());
  write_product(result, Write::kReplace, product);
  return result;
}

void write_reference_fp8_product(const at::Tensor& total, Write write, const Fp8Product& product) {
  const at::Tensor sums = at::mm(from_fp8(product.left.values), from_fp8(product.right.values).t());
  sums.mul_(product.left.scale * product.right.scale);
  if (product.bias.defined()) sums.add_(product.bias);
  write == Write::kAdd ? total.add_(sums) : total.copy_(sums);
}

}  // namespace shardwright::ops
