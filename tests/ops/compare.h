#pragma once

#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <functional>
#include <vector>

#include "support/devices.h"
#include "support/expect.h"

namespace shardwright::testing {

using Tensors = std::vector<at::Tensor>;
using Function = std::function<Tensors(const Tensors&)>;

inline Tensors as_leaves(Tensors tensors, const at::TensorOptions& options) {
  for (at::Tensor& tensor : tensors) tensor = tensor.detach().to(options).requires_grad_();
  return tensors;
}

/// The power of two that brings the largest magnitude just under half of the format's range.
inline double fp8_scale(const at::Tensor& x, at::ScalarType format) {
  const int top_exponent = format == at::kFloat8_e5m2 ? 14 : 7;
  return std::ldexp(1.0, std::ilogb(x.abs().max().item<double>()) - top_exponent);
}

/// What is left of `x` in FP8, by ATen's own conversion. In fp64 on the CPU.
inline at::Tensor through_fp8(const at::Tensor& x, at::ScalarType format) {
  const double scale = fp8_scale(x, format);
  return (x.detach().to(at::kCPU, at::kFloat) / scale).to(format).to(at::kDouble) * scale;
}

class OperatorTest : public OnDevices {
 protected:
  /// Compares the outputs and gradients of `ours` with those of `plain` in fp64 on the CPU.
  static void expect_same(const Function& ours, const Function& plain, const Tensors& inputs) {
    const at::TensorOptions exact = at::device(at::kCPU).dtype(at::kDouble);
    const Tensors our_inputs = as_leaves(inputs, GetParam());
    const Tensors plain_inputs = as_leaves(inputs, exact);
    const Tensors outputs = ours(our_inputs);
    const Tensors expected = plain(plain_inputs);
    ASSERT_EQ(outputs.size(), expected.size());

    Tensors seeds;
    for (size_t i = 0; i < outputs.size(); ++i) {
      ASSERT_TRUE(close(outputs[i], expected[i], tolerance())) << "output " << i;
      seeds.push_back(at::randn(outputs[i].sizes()).to(outputs[i].options()));
    }
    torch::autograd::backward(outputs, seeds);
    for (at::Tensor& seed : seeds) seed = seed.to(exact);
    torch::autograd::backward(expected, seeds);
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_TRUE(close(our_inputs[i].grad(), plain_inputs[i].grad(), tolerance()))
          << "gradient " << i;
    }
  }
};

}  // namespace shardwright::testing
