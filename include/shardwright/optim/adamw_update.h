#pragma once

#include <ATen/core/Tensor.h>

#include <span>

/// The arithmetic of the optimizer on plain tensors. Nothing here makes the host wait for a device.
namespace shardwright {

struct AdamWSettings {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

/// One parameter's part of an update. The four large tensors are contiguous, of one size and one
/// floating dtype, and may be empty.
struct AdamWSlice {
  at::Tensor weight;
  at::Tensor gradient;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor step;  ///< int64 scalar on the weight's device: the updates made so far
  AdamWSettings settings;
};

/// Updates every slice in one pass, as torch.optim.AdamW does, and adds 1 to its step.
///
/// `norm` is the global gradient norm, an fp32 scalar on the slices' device, or undefined. If it
/// is not finite, nothing changes. With `max_norm` > 0, gradients count as if multiplied by
/// min(1, max_norm / (norm + 1e-6)); they are not written to.
void adamw_update(std::span<const AdamWSlice> slices, const at::Tensor& norm, double max_norm);

/// The sum of the squares of all elements of contiguous tensors: an fp64 scalar on `device`, the
/// same bits on every call.
at::Tensor sum_of_squares(at::TensorList tensors, at::Device device);

}  // namespace shardwright
