#pragma once

#include <cstdint>

#include "base/kernel_launch.h"

/// The CUDA kernels of the operators, on plain pointers. A `void*` points to elements of the
/// launch's dtype, and what is not `Strided` is contiguous. Outputs overlap no input.
namespace shardwright::cuda {

/// An input whose tokens are each contiguous, and `stride` elements apart. Absent if null.
struct Strided {
  const void* data;
  int64_t stride;
};

/// A norm sees tokens * heads rows of `width` elements.
struct Shape {
  int64_t tokens;
  int64_t heads;
  int64_t width;
};

struct NormArguments {
  Shape shape;
  Strided x;
  Strided residual;
  const void* weight;
  float eps;
  void* normed;
  void* sum;  ///< written only if there is a residual
  float* inverse_rms;
};

void add_rms_norm(const NormArguments& arguments, Launch launch);

struct NormBackwardArguments {
  Shape shape;
  Strided normed_gradient;
  Strided sum_gradient;
  Strided sum;
  const void* weight;
  const float* inverse_rms;
  void* input_gradient;
  float* weight_partials;  ///< [partials, width], whose sum is the weight's gradient; or null
};

/// How many rows `weight_partials` needs, given the other arguments.
int64_t count_norm_partials(const NormBackwardArguments& arguments, Dtype dtype);

void add_rms_norm_backward(const NormBackwardArguments& arguments, Launch launch);

struct RopeArguments {
  Shape shape;
  Strided x;
  const float* cos;
  const float* sin;
  float direction;  ///< 1, or -1 for the inverse rotation
  void* rotated;
};

void rope(const RopeArguments& arguments, Launch launch);

struct SwigluArguments {
  int64_t tokens;
  int64_t width;
  Strided gate_up;
  Strided gradient;  ///< only backward reads it
  void* result;      ///< [tokens, width] from forward, [tokens, 2 * width] from backward
};

void swiglu(const SwigluArguments& arguments, Launch launch);
void swiglu_backward(const SwigluArguments& arguments, Launch launch);

struct CrossEntropyArguments {
  int64_t rows;
  int vocabulary;
  void* logits;
  const int64_t* labels;  ///< one that is out of range gives a loss of NaN
  bool leave_gradient;    ///< whether the logits are overwritten with their gradient
  float* losses;
  int64_t* predicted;
};

void cross_entropy(const CrossEntropyArguments& arguments, Launch launch);

}  // namespace shardwright::cuda
