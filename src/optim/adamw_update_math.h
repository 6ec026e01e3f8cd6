#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define SHARDWRIGHT_EVERYWHERE __host__ __device__ __forceinline__
#else
#define SHARDWRIGHT_EVERYWHERE [[gnu::always_inline]] inline
#endif

/// AdamW on one element, for the CPU's loops and the CUDA kernel alike.
namespace shardwright::adamw {

/// AdamWSettings, without the header that brings in ATen.
struct Settings {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
};

/// What all elements of a slice share in one update.
template <typename Real>
struct Factors {
  Real clip;
  Real decay;
  Real one_minus_beta1;
  Real beta2;
  Real one_minus_beta2;
  Real step_size;
  Real inverse_root_correction;
  Real eps;
};

SHARDWRIGHT_EVERYWHERE float clip_factor(float norm, float max_norm) {
  return max_norm > 0 ? fminf(1.0F, max_norm / (norm + 1e-6F)) : 1.0F;
}

/// `step` counts this update.
template <typename Real>
SHARDWRIGHT_EVERYWHERE Factors<Real> factors_at(int64_t step, const Settings& settings,
                                                float clip) {
  const double correction1 = 1 - pow(settings.beta1, static_cast<double>(step));
  const double correction2 = 1 - pow(settings.beta2, static_cast<double>(step));
  return {clip,
          static_cast<Real>(1 - settings.lr * settings.weight_decay),
          static_cast<Real>(1 - settings.beta1),
          static_cast<Real>(settings.beta2),
          static_cast<Real>(1 - settings.beta2),
          static_cast<Real>(settings.lr / correction1),
          static_cast<Real>(1 / sqrt(correction2)),
          static_cast<Real>(settings.eps)};
}

template <typename Real, typename Stored>
SHARDWRIGHT_EVERYWHERE void update_element(const Factors<Real>& factors, Stored& weight,
                                           Stored gradient, Stored& exp_avg, Stored& exp_avg_sq) {
  const Real clipped = static_cast<Real>(gradient) * factors.clip;
  const auto old_mean = static_cast<Real>(exp_avg);
  const Real mean = old_mean + factors.one_minus_beta1 * (clipped - old_mean);
  const Real square =
      static_cast<Real>(exp_avg_sq) * factors.beta2 + factors.one_minus_beta2 * clipped * clipped;
  const Real denominator = std::sqrt(square) * factors.inverse_root_correction + factors.eps;
  weight = static_cast<Stored>(static_cast<Real>(weight) * factors.decay -
                               factors.step_size * mean / denominator);
  exp_avg = static_cast<Stored>(mean);
  exp_avg_sq = static_cast<Stored>(square);
}

}  // namespace shardwright::adamw
