#include "base/random.h"

#include <ATen/ATen.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "base/parallel.h"
#include "base/scramble.h"

namespace shardwright {
namespace {

/// The Box-Muller transform of the two halves of `bits`.
float to_normal(uint64_t bits) {
  const float radius = (static_cast<float>(bits >> 32) + 0.5F) * 0x1p-32F;
  const float turn = static_cast<float>(bits & 0xffffffff) * 0x1p-32F;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
}

template <typename ValueAt>
void fill(const at::Tensor& into, const ValueAt& value_at) {
  const at::Tensor values = at::empty(into.sizes(), at::kFloat);
  auto* data = values.data_ptr<float>();
  parallel_for(values.numel(), 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) data[i] = value_at(i);
  });
  into.copy_(values);
}

}  // namespace

RandomField::RandomField(uint64_t seed, std::string_view purpose, uint64_t round)
    : key_(scramble(seed + kGoldenRatio)) {
  for (const char letter : purpose) key_ = scramble(key_ + static_cast<unsigned char>(letter));
  key_ = scramble(key_ + round * kGoldenRatio);
}

uint64_t RandomField::bits(uint64_t index) const {
  return scramble(scramble((index + 1) * kGoldenRatio) ^ key_);
}

std::vector<int64_t> RandomField::permutation(int64_t count) const {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t last = count - 1; last > 0; --last) {
    std::swap(order[last], order[bits(last) % (last + 1)]);
  }
  return order;
}

void RandomField::fill_normal(const at::Tensor& into, int64_t first_index, double deviation) const {
  fill(into,
       [&](int64_t i) { return static_cast<float>(deviation) * to_normal(bits(first_index + i)); });
}

void RandomField::fill_uniform(const at::Tensor& into, int64_t first_index, double bound) const {
  fill(into, [&](int64_t i) {
    return static_cast<float>(bound * 0x1p-63 *
                              static_cast<double>(static_cast<int64_t>(bits(first_index + i))));
  });
}

}  // namespace shardwright
