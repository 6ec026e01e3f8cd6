#pragma once

#include "base/kernel_launch.h"
#include "ops/kernels.h"

namespace shardwright::ops {

/// Our CUDA kernels, for fp32 and bf16: allocates their outputs and enqueues them.
class FusedKernels final : public Kernels {
 public:
  explicit FusedKernels(cuda::CurrentStream current_stream) : current_stream_(current_stream) {}

  static bool accept(const at::Tensor& x) {
    return x.numel() > 0 && (x.scalar_type() == at::kFloat || x.scalar_type() == at::kBFloat16);
  }

  NormResult add_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                          double eps) const override;
  NormGradients add_rms_norm_backward(const NormBackward& saved) const override;
  at::Tensor rope(const at::Tensor& x, const RotaryTable& table, Rotation rotation) const override;
  at::Tensor swiglu(const at::Tensor& gate_up) const override;
  at::Tensor swiglu_backward(const at::Tensor& gradient, const at::Tensor& gate_up) const override;
  RowLosses cross_entropy(const at::Tensor& logits, const at::Tensor& labels,
                          bool leave_gradient) const override;

 private:
  cuda::Launch launch_for(const at::Tensor& x) const;

  cuda::CurrentStream current_stream_;
};

}  // namespace shardwright::ops
