#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/scramble.h"

/// AdamW on one element, for the CPU's loops and the CUDA kernel alike. It uses only operations
/// that IEEE 754 defines exactly, so both give the same bits.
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

/// Unlike pow(), which each library rounds in its own way.
SHARDWRIGHT_EVERYWHERE double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

/// `step` counts this update.
template <typename Real>
SHARDWRIGHT_EVERYWHERE Factors<Real> factors_at(int64_t step, const Settings& settings,
                                                float clip) {
  const double correction1 = 1 - power(settings.beta1, step);
  const double correction2 = 1 - power(settings.beta2, step);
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

/// Where an update's noise starts. Each element's is kGoldenRatio further on.
SHARDWRIGHT_EVERYWHERE uint64_t noise_at(uint64_t key, int64_t step, int64_t index) {
  return scramble(key + step * kGoldenRatio) + index * kGoldenRatio;
}

/// One of the two bf16 values around `value`, each the likelier the nearer it is.
SHARDWRIGHT_EVERYWHERE float round_stochastically(float value, uint64_t noise) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  const bool is_finite = (bits & 0x7f800000U) != 0x7f800000U;
  if (is_finite) bits = (bits + (noise & 0xffffU)) & 0xffff0000U;
  memcpy(&value, &bits, sizeof(bits));
  return value;
}

/// Leaves three values that bf16 holds exactly.
SHARDWRIGHT_EVERYWHERE void round_element(uint64_t noise, float& weight, float& exp_avg,
                                          float& exp_avg_sq) {
  const uint64_t bits = scramble(noise);
  weight = round_stochastically(weight, bits);
  exp_avg = round_stochastically(exp_avg, bits >> 16);
  exp_avg_sq = round_stochastically(exp_avg_sq, bits >> 32);
}

}  // namespace shardwright::adamw
