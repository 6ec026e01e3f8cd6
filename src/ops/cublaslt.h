#pragma once

#include <ATen/core/Tensor.h>
#include <cublasLt.h>

#include "ops/products.h"

namespace shardwright::ops {

/// One product as cuBLASLt sees it. ATen cannot add an FP8 product to its output, and takes no
/// algorithm but the first that the heuristic names.
class LtProduct {
 public:
  using Algorithm = cublasLtMatmulAlgo_t;

  /// What an FP8 product has besides.
  struct Scales {
    at::Tensor left;
    at::Tensor right;
    bool fast_sums = false;
  };

  /// Throws InputError unless torch has loaded the library.
  static void check_library();
  /// Whether each factor is contiguous along one dimension, and all rows start on 16 bytes.
  static bool accepts(const at::Tensor& total, const Product& product);

  /// `total` gives only the layout of what is written.
  LtProduct(const at::Tensor& total, Product product, Scales scales);

  /// Up to `count`, the likely fastest first.
  std::vector<Algorithm> algorithms(int count) const;
  /// For one that was found for similar sizes.
  bool can_use(const Algorithm& algorithm) const;
  void run(const at::Tensor& total, Write write, const Algorithm& algorithm) const;

 private:
  Product product_;
  Scales scales_;
  // The descriptors are plain values, so none has to be destroyed. The library's calls lack const.
  mutable cublasLtMatmulDescOpaque_t operation_{};
  mutable cublasLtMatrixLayoutOpaque_t a_;
  mutable cublasLtMatrixLayoutOpaque_t b_;
  mutable cublasLtMatrixLayoutOpaque_t c_;
};

}  // namespace shardwright::ops
