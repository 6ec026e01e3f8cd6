#pragma once

#include "optim/adamw_update_math.h"
#include "shardwright/optim/adamw_update.h"

namespace shardwright::adamw {

/// One way to compute the functions of adamw_update.h, which have checked the arguments.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void update(std::span<const AdamWSlice> slices, const at::Tensor& norm,
                      double max_norm) const = 0;
  virtual at::Tensor sum_of_squares(at::TensorList tensors, at::Device device) const = 0;
};

/// Plain ATen, for any device. It rounds stochastically on the host.
const Kernels& reference_kernels();

/// Vectorised loops on ATen's threads.
const Kernels& cpu_kernels();

/// The fastest kernels that this build has for `device`.
const Kernels& kernels_for(at::Device device);

inline bool rounds_stochastically(const AdamWSlice& slice) {
  return slice.rounding && slice.weight.scalar_type() == at::kBFloat16;
}

inline Settings settings_of(const AdamWSlice& slice) {
  const AdamWSettings& given = slice.settings;
  return {given.lr, given.beta1, given.beta2, given.eps, given.weight_decay};
}

}  // namespace shardwright::adamw
