#pragma once

#include <cstdint>
#include <vector>

#include "base/kernel_launch.h"
#include "optim/adamw_update_math.h"

/// The optimizer's CUDA kernels, on plain pointers. A `void*` points to contiguous elements of the
/// launch's dtype.
namespace shardwright::cuda {

struct UpdateSlice {
  int64_t count;
  void* weight;
  const void* gradient;
  void* exp_avg;
  void* exp_avg_sq;
  void* cast;  ///< bf16, or null
  int64_t* step;
  adamw::Settings settings;
  uint64_t rounding_key;
  int64_t first_index;  ///< negative to round to nearest
};

/// As shardwright::adamw_update; `norm` may be null.
void adamw_update(const std::vector<UpdateSlice>& slices, const float* norm, float max_norm,
                  Launch launch);

struct Elements {
  int64_t count;
  const void* data;
};

int64_t count_square_partials(const std::vector<Elements>& tensors);

/// Writes that many partial sums of the squares of all elements.
void sum_squares(const std::vector<Elements>& tensors, double* partials, Launch launch);

}  // namespace shardwright::cuda
