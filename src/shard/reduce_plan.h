#pragma once

#include "shard/context.h"

namespace shardwright {

/// Where a parameter's shard lies in its bucket's flat gradient, in elements.
struct GradientSlot {
  int64_t offset;
  int64_t padded_size;  ///< the same on every rank
  int64_t full_size;
  bool packed;  ///< packed slots come first

  /// The part of a flat full gradient that `rank` owns.
  at::Tensor part_of(const at::Tensor& gradient, int rank) const {
    return elements(gradient, rank * padded_size, padded_size);
  }
};

struct GradientLayout {
  std::vector<GradientSlot> slots;
  int64_t packed_size = 0;
  int64_t size = 0;
};

/// One reduction of full gradients over the shard group.
class ReducePlan {
 public:
  virtual ~ReducePlan() = default;

  /// Takes the plan's staging memory. It is called twice: first to measure, then with the buffer.
  virtual void carve(Carver& carver) = 0;
  virtual Pending post(const Label& label) = 0;
  /// Once the messages are through, adds `scale` times the sum over ranks to `total`.
  virtual void add_to(const at::Tensor& total, double scale, bool overwrite) = 0;
};

/// `gradients` are flat and contiguous, one for each slot; the plan keeps them alive. For one rank,
/// any may be undefined, and slots that are `written` already are never overwritten.
std::unique_ptr<ReducePlan> plan_alone(const GradientLayout& layout,
                                       std::vector<at::Tensor> gradients,
                                       std::vector<bool> written);
/// The gradients are of one dtype.
std::unique_ptr<ReducePlan> plan_exchange(const Group& group, const GradientLayout& layout,
                                          std::vector<at::Tensor> gradients,
                                          at::ScalarType total_dtype);
/// If `total` is defined, the sums replace its contents as they are, and add_to() does nothing.
std::unique_ptr<ReducePlan> plan_sum(const Group& group, const GradientLayout& layout,
                                     std::vector<at::Tensor> gradients, at::ScalarType dtype,
                                     at::Tensor total);

}  // namespace shardwright
