#pragma once

#include <ATen/core/Tensor.h>

/// Matrix products into a given tensor. Autograd sees none of them.
namespace shardwright::ops {

enum class Write : uint8_t { kReplace, kAdd };

inline Write write_mode(bool overwrite) {
  return overwrite ? Write::kReplace : Write::kAdd;
}

/// scale * left @ right + bias.
struct Product {
  at::Tensor left;
  at::Tensor right;
  at::Tensor bias;  ///< [columns], if defined. The product then replaces a total of its dtype
  double scale = 1;
  bool tuned = false;  ///< a GPU's algorithm is chosen by timing, as tuner.h describes
};

/// `total` may be wider than the factors.
void write_product(const at::Tensor& total, Write write, const Product& product);
at::Tensor new_product(const Product& product);

/// The two ways that write_product() chooses between.
void write_aten_product(at::Tensor total, Write write, const Product& product);
void write_tuned_product(const at::Tensor& total, Write write, const Product& product);

/// Stands for `values` times `scale`, an fp32 scalar on the same device.
struct Fp8Matrix {
  at::Tensor values;
  at::Tensor scale;
};

/// left [rows, inner] times the transpose of right [columns, inner], the only layout that FP8
/// tensor cores read. Both are contiguous, and `inner` and `columns` multiples of kFp8Multiple.
struct Fp8Product {
  Fp8Matrix left;
  Fp8Matrix right;
  at::Tensor bias;  ///< bf16 [columns], or undefined
  /// Leaves the sums in the tensor cores' accumulators, which are narrower than fp32.
  bool fast_sums = false;
  bool tuned = false;
};

/// Writes to a contiguous `total` in bf16 or fp32: through cuBLASLt on a GPU.
void write_fp8_product(const at::Tensor& total, Write write, const Fp8Product& product);

/// The same from the factors' exact values in fp32, on any device.
void write_reference_fp8_product(const at::Tensor& total, Write write, const Fp8Product& product);

}  // namespace shardwright::ops
