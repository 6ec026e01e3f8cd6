#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace shardwright {

/// Random numbers addressed by index, with no state: the value at an index is the same on any
/// rank, mesh and platform. Saved runs rely on these values, so they must never change.
class RandomField {
 public:
  RandomField(uint64_t seed, std::string_view purpose, uint64_t round = 0);

  uint64_t bits(uint64_t index) const;
  /// Uniform over 0 to `count` - 1.
  std::vector<int64_t> permutation(int64_t count) const;
  /// Fills `into` with the normal values at `first_index` onwards.
  void fill_normal(const at::Tensor& into, int64_t first_index, double deviation) const;
  /// The same, uniform between -`bound` and `bound`.
  void fill_uniform(const at::Tensor& into, int64_t first_index, double bound) const;

 private:
  uint64_t key_;
};

}  // namespace shardwright
