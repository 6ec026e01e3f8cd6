#pragma once

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#include <cuda_runtime.h>

#include <algorithm>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names

enum __nv_fp8_interpretation_t : uint8_t { __NV_E4M3, __NV_E5M2 };
enum __nv_saturation_t : uint8_t { __NV_SATFINITE };

/// Rounds to nearest, ties to even. `x` becomes the low byte.
inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t /*saturation*/,
                                         __nv_fp8_interpretation_t format) {
  const auto byte = [&](float value) {
    return format == __NV_E4M3 ? c10::Float8_e4m3fn(std::clamp(value, -448.0F, 448.0F)).x
                               : c10::Float8_e5m2(std::clamp(value, -57344.0F, 57344.0F)).x;
  };
  return byte(pair.x) | byte(pair.y) << 8;
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
