#include "base/check.h"
#include "ops/ops.h"
#include "ops/products.h"

namespace shardwright::ops {

void check_fp8_device(at::Device device) {
  if (device.is_cpu()) return;
  fail<InputError>("this build has no FP8 products for {}. Use --dtype bf16.", device.str());
}

void write_tuned_product(const at::Tensor& total, Write write, const Product& product) {
  write_aten_product(total, write, product);
}

void write_fp8_product(const at::Tensor& total, Write write, const Fp8Product& product) {
  write_reference_fp8_product(total, write, product);
}

}  // namespace shardwright::ops
