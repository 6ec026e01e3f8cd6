#pragma once

#include <ATen/core/Tensor.h>

#include "ops/ops.h"

namespace shardwright::ops {

struct NormResult {
  at::Tensor normed;
  at::Tensor sum;
  at::Tensor inverse_rms;  ///< one for each row, in at least fp32
};

/// What the backward of a norm reads.
struct NormBackward {
  at::Tensor normed_gradient;
  at::Tensor sum_gradient;  ///< may be undefined
  at::Tensor sum;
  at::Tensor inverse_rms;
  at::Tensor weight;
  bool needs_weight_gradient = true;
};

struct NormGradients {
  at::Tensor input;
  at::Tensor weight;
};

enum class Rotation : int8_t { kForward = 1, kBackward = -1 };

struct RowLosses {
  at::Tensor losses;     ///< [rows], in at least fp32
  at::Tensor predicted;  ///< int64 [rows]: the first largest logit
};

/// The arithmetic under the operators of ops.h, which have checked the arguments. No autograd.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual NormResult add_rms_norm(const at::Tensor& x, const at::Tensor& residual,
                                  const at::Tensor& weight, double eps) const = 0;
  virtual NormGradients add_rms_norm_backward(const NormBackward& saved) const = 0;

  virtual at::Tensor rope(const at::Tensor& x, const RotaryTable& table,
                          Rotation rotation) const = 0;

  virtual at::Tensor swiglu(const at::Tensor& gate_up) const = 0;
  virtual at::Tensor swiglu_backward(const at::Tensor& gradient,
                                     const at::Tensor& gate_up) const = 0;

  /// Consumes contiguous `logits` [rows, vocabulary]. With `leave_gradient` they become the
  /// gradient of the summed losses, softmax minus one-hot.
  virtual RowLosses cross_entropy(const at::Tensor& logits, const at::Tensor& labels,
                                  bool leave_gradient) const = 0;
};

/// Plain ATen, for any device and floating dtype.
const Kernels& reference_kernels();

/// The fastest kernels that this build has for the device and dtype of `x`.
const Kernels& kernels_for(const at::Tensor& x);

}  // namespace shardwright::ops
