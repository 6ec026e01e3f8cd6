#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <string>

namespace shardwright::testing {

/// A test that runs in fp32 and bf16, on the CPU and on a GPU if there is one.
class OnDevices : public ::testing::TestWithParam<at::TensorOptions> {
 public:
  static auto all() {
    return ::testing::Values(at::device(at::kCPU).dtype(at::kFloat),
                             at::device(at::kCPU).dtype(at::kBFloat16),
                             at::device(at::Device(at::kCUDA, 0)).dtype(at::kFloat),
                             at::device(at::Device(at::kCUDA, 0)).dtype(at::kBFloat16));
  }

  static std::string name(const ::testing::TestParamInfo<at::TensorOptions>& info) {
    return std::string(info.param.device().is_cpu() ? "cpu" : "cuda") +
           (info.param.dtype() == at::kFloat ? "_fp32" : "_bf16");
  }

 protected:
  void SetUp() override {
    if (device().is_cuda() && !at::hasCUDA()) GTEST_SKIP() << "there is no GPU";
    at::manual_seed(0);
  }

  static at::Device device() { return GetParam().device(); }
  static bool is_fp32() { return GetParam().dtype() == at::kFloat; }
  static at::Tensor random(at::IntArrayRef shape) { return at::randn(shape).to(GetParam()); }

  /// In bf16, four roundings of half a unit in the last place.
  static double tolerance() { return is_fp32() ? 1e-5 : 4.0 / 256; }
};

}  // namespace shardwright::testing
