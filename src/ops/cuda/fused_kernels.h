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
                          double eps, Amax amax) const override;
  NormGradients add_rms_norm_backward(const NormBackward& saved) const override;
  at::Tensor rope(const Qkv& parts, const RotaryTable& table, Rotation rotation,
                  Amax amax) const override;
  at::Tensor swiglu(const at::Tensor& gate_up, Amax amax) const override;
  at::Tensor swiglu_backward(const at::Tensor& gradient, const at::Tensor& gate_up,
                             Amax amax) const override;
  GatedProduct gated_product(const at::Tensor& x, const at::Tensor& weight) const override;
  at::Tensor amax(const at::Tensor& x) const override;
  Fp8Cast cast_to_fp8(const at::Tensor& x, const at::Tensor& amax,
                      const Fp8Request& request) const override;
  void add_rows(const at::Tensor& total, const at::Tensor& rows, const at::Tensor& values,
                int64_t skipped) const override;
  RowLosses cross_entropy(const at::Tensor& logits, const at::Tensor& labels,
                          const at::Tensor& weights, bool leave_gradient) const override;

 private:
  cuda::Launch launch_for(const at::Tensor& x) const;

  cuda::CurrentStream current_stream_;
};

}  // namespace shardwright::ops
