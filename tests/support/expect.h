#pragma once

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "shardwright/base/error.h"

namespace shardwright::testing {

/// Whether the shapes are equal and no element is further off than `tolerance` times the largest
/// expected magnitude.
inline ::testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected,
                                        double tolerance = 1e-5) {
  if (!actual.defined()) return ::testing::AssertionFailure() << "the tensor is undefined";
  if (actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure()
           << "shape " << actual.sizes() << ", not " << expected.sizes();
  }
  if (expected.numel() == 0) return ::testing::AssertionSuccess();
  const at::Tensor want = expected.detach().to(at::kCPU, at::kDouble);
  const auto off = (actual.detach().to(at::kCPU, at::kDouble) - want).abs().max().item<double>();
  const auto scale = want.abs().max().item<double>();
  if (off <= tolerance * scale) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << off << " at a scale of " << scale;
}

/// The message of the `E` that `action` throws.
template <typename E = InputError, typename Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const E& error) {
    return message_of(error);
  }
  return "(nothing was thrown)";
}

}  // namespace shardwright::testing
