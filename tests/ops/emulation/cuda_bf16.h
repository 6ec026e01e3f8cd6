#pragma once

#include <c10/util/BFloat16.h>

// Both round to nearest, ties to even. A type of its own, so that kernels get the names that nvcc
// gives them.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
struct __nv_bfloat16 : c10::BFloat16 {
  using BFloat16::BFloat16;
};
