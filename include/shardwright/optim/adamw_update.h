#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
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

/// Stochastic rounding of bf16 state. Rounding to nearest would lose every update below half a
/// unit in the last place. The noise depends on the key, the step and an element's index alone.
struct StochasticRounding {
  uint64_t key = 0;
  int64_t first_index = 0;  ///< of the slice's first element, in the whole parameter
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
  std::optional<StochasticRounding> rounding;  ///< only bf16 heeds it
  at::Tensor cast;  ///< if defined, bf16 memory for as many elements, which gets the new weight too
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
