#pragma once

#include "base/kernel_launch.h"
#include "optim/adamw_update_kernels.h"

namespace shardwright::adamw {

/// Our CUDA kernels for the tensors in fp32 and bf16, and the reference for any others.
class FusedKernels final : public Kernels {
 public:
  explicit FusedKernels(cuda::CurrentStream current_stream) : current_stream_(current_stream) {}

  void update(std::span<const AdamWSlice> slices, const at::Tensor& norm,
              double max_norm) const override;
  at::Tensor sum_of_squares(at::TensorList tensors, at::Device device) const override;

 private:
  cuda::CurrentStream current_stream_;
};

}  // namespace shardwright::adamw
