// Runs the kernels' tests on CPU tensors with the emulated CUDA kernels in place of the CPU's own.
// The linker takes the two `kernels_for` from here, and leaves those of the libraries.

#include <gtest/gtest.h>

#include "ops/cuda/fused_kernels.h"
#include "ops/emulation/device.h"
#include "optim/cuda/fused_kernels.h"

namespace shardwright {
namespace {

void* no_stream() {
  return nullptr;
}

class RequireKernels : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& /*test*/) override {
    before_ = emulation::grids_run();
  }

  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    EXPECT_GT(emulation::grids_run(), before_) << "the test ran no CUDA kernel";
  }

  int64_t before_ = 0;
};

}  // namespace

const ops::Kernels& ops::kernels_for(const at::Tensor& x) {
  static const FusedKernels fused(no_stream);
  return FusedKernels::accept(x) ? fused : reference_kernels();
}

const adamw::Kernels& adamw::kernels_for(at::Device /*device*/) {
  static const FusedKernels fused(no_stream);
  return fused;
}

}  // namespace shardwright

int main(int argc, char** argv) {
  GTEST_FLAG_SET(filter, "*/cpu_*");
  ::testing::InitGoogleTest(&argc, argv);
  ::testing::UnitTest::GetInstance()->listeners().Append(new shardwright::RequireKernels);
  return RUN_ALL_TESTS();
}
