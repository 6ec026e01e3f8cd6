#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "base/parallel.h"
#include "optim/adamw_update_kernels.h"

// The loader picks the widest copy that the processor can run. It does so before ThreadSanitizer
// has started, which would crash an instrumented build.
#if defined(__x86_64__) && defined(__OPTIMIZE__)
#define SHARDWRIGHT_WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SHARDWRIGHT_WIDEST_VECTORS
#endif

namespace shardwright::adamw {
namespace {

/// A thread's piece of work. Its size is fixed, so that no sum depends on the number of threads.
struct Chunk {
  size_t tensor;
  int64_t begin;
  int64_t count;
};

void append_chunks(size_t tensor, int64_t elements, std::vector<Chunk>& chunks) {
  constexpr int64_t kChunkElements = 1 << 16;
  for (int64_t begin = 0; begin < elements; begin += kChunkElements) {
    chunks.push_back({tensor, begin, std::min(kChunkElements, elements - begin)});
  }
}

template <typename Real, typename Stored>
[[gnu::always_inline]] inline void update_elements(Factors<Real> factors, int64_t count,
                                                   Stored* __restrict weight,
                                                   const Stored* __restrict gradient,
                                                   Stored* __restrict exp_avg,
                                                   Stored* __restrict exp_avg_sq) {
  for (int64_t i = 0; i < count; ++i) {
    update_element(factors, weight[i], gradient[i], exp_avg[i], exp_avg_sq[i]);
  }
}

SHARDWRIGHT_WIDEST_VECTORS void update_elements(Factors<float> factors, int64_t count,
                                                float* weight, const float* gradient,
                                                float* exp_avg, float* exp_avg_sq) {
  update_elements<float, float>(factors, count, weight, gradient, exp_avg, exp_avg_sq);
}

SHARDWRIGHT_WIDEST_VECTORS void update_and_round(Factors<float> factors, uint64_t noise,
                                                 int64_t count, at::BFloat16* __restrict weight,
                                                 const at::BFloat16* __restrict gradient,
                                                 at::BFloat16* __restrict exp_avg,
                                                 at::BFloat16* __restrict exp_avg_sq) {
  for (int64_t i = 0; i < count; ++i, noise += kGoldenRatio) {
    float wide_weight = weight[i];
    float mean = exp_avg[i];
    float square = exp_avg_sq[i];
    update_element<float, float>(factors, wide_weight, gradient[i], mean, square);
    round_element(noise, wide_weight, mean, square);
    weight[i] = wide_weight;
    exp_avg[i] = mean;
    exp_avg_sq[i] = square;
  }
}

/// The lanes are explicit, so that the order of the sum is the same for any vector width.
template <typename Stored>
[[gnu::always_inline]] inline double sum_squares(const Stored* values, int64_t count) {
  constexpr int kLanes = 32;
  std::array<double, kLanes> lanes{};
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto value = static_cast<double>(values[done + lane]);
      lanes[lane] += value * value;
    }
  }
  for (; done < count; ++done) {
    const auto value = static_cast<double>(values[done]);
    lanes[0] += value * value;
  }
  return std::accumulate(lanes.begin(), lanes.end(), 0.0);
}

SHARDWRIGHT_WIDEST_VECTORS double sum_squares(const float* values, int64_t count) {
  return sum_squares<float>(values, count);
}

void update_chunk(const AdamWSlice& slice, const Chunk& chunk, float clip) {
  const int64_t step = *slice.step.const_data_ptr<int64_t>() + 1;
  if (rounds_stochastically(slice)) {
    const auto at_chunk = [&](const at::Tensor& tensor) {
      return tensor.mutable_data_ptr<at::BFloat16>() + chunk.begin;
    };
    const auto [key, first_index] = slice.rounding.value_or(StochasticRounding());
    return update_and_round(factors_at<float>(step, settings_of(slice), clip),
                            noise_at(key, step, first_index + chunk.begin), chunk.count,
                            at_chunk(slice.weight), at_chunk(slice.gradient),
                            at_chunk(slice.exp_avg), at_chunk(slice.exp_avg_sq));
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kBFloat16, at::kHalf, slice.weight.scalar_type(), "adamw", [&] {
        update_elements(factors_at<at::opmath_type<scalar_t>>(step, settings_of(slice), clip),
                        chunk.count, slice.weight.mutable_data_ptr<scalar_t>() + chunk.begin,
                        slice.gradient.const_data_ptr<scalar_t>() + chunk.begin,
                        slice.exp_avg.mutable_data_ptr<scalar_t>() + chunk.begin,
                        slice.exp_avg_sq.mutable_data_ptr<scalar_t>() + chunk.begin);
      });
}

/// While the chunk is still in the cache.
void cast_chunk(const AdamWSlice& slice, const Chunk& chunk) {
  if (!slice.cast.defined()) return;
  AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kBFloat16, at::kHalf, slice.weight.scalar_type(), "adamw", [&] {
        const scalar_t* weight = slice.weight.const_data_ptr<scalar_t>() + chunk.begin;
        std::transform(weight, weight + chunk.count,
                       slice.cast.mutable_data_ptr<at::BFloat16>() + chunk.begin,
                       [](scalar_t value) { return at::BFloat16(static_cast<float>(value)); });
      });
}

double sum_chunk(const at::Tensor& tensor, const Chunk& chunk) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kBFloat16, at::kHalf, tensor.scalar_type(), "norm",
      [&] { return sum_squares(tensor.const_data_ptr<scalar_t>() + chunk.begin, chunk.count); });
}

class CpuKernels final : public Kernels {
 public:
  void update(std::span<const AdamWSlice> slices, const at::Tensor& norm,
              double max_norm) const override {
    float clip = 1;
    if (norm.defined()) {
      const auto value = norm.item<float>();
      if (!std::isfinite(value)) return;
      clip = clip_factor(value, static_cast<float>(max_norm));
    }
    std::vector<Chunk> chunks;
    for (size_t i = 0; i < slices.size(); ++i) append_chunks(i, slices[i].weight.numel(), chunks);
    parallel_for(std::ssize(chunks), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        update_chunk(slices[chunks[i].tensor], chunks[i], clip);
        cast_chunk(slices[chunks[i].tensor], chunks[i]);
      }
    });
    for (const AdamWSlice& slice : slices) ++*slice.step.mutable_data_ptr<int64_t>();
  }

  at::Tensor sum_of_squares(at::TensorList tensors, at::Device /*device*/) const override {
    std::vector<Chunk> chunks;
    for (size_t i = 0; i < tensors.size(); ++i) append_chunks(i, tensors[i].numel(), chunks);
    std::vector<double> sums(chunks.size());
    parallel_for(std::ssize(chunks), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        sums[i] = sum_chunk(tensors[chunks[i].tensor], chunks[i]);
    });
    return at::scalar_tensor(std::accumulate(sums.begin(), sums.end(), 0.0), at::kDouble);
  }
};

}  // namespace

const Kernels& cpu_kernels() {
  static const CpuKernels kernels;
  return kernels;
}

}  // namespace shardwright::adamw
