// The race check must see what our own kernels touch, and only that. Run with --keep-going.

#include <dlfcn.h>

#include "ops/kernels.h"
#include "shardwright/base/stream.h"
#include "shardwright/optim/adamw_update.h"
#include "support/expect.h"

namespace shardwright::testing {
namespace {

const at::Device kGpu(at::kCUDA, 0);

/// How many faults `first` and `second` cause on two streams, with nothing to order them.
int faults_between(const std::function<void()>& first, const std::function<void()>& second) {
  auto* const faults = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "stand_in_faults"));
  const Stream side = Stream::side(kGpu);
  Stream::current(kGpu).record().synchronize();
  const int before = faults();
  first();
  {
    const auto on_side = side.use();
    second();
  }
  side.record().synchronize();
  return faults() - before;
}

TEST(OwnKernel, RacesWithAWriteToWhatItReadsAndNoOther) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const at::Tensor wider = at::ones({300, 96}, at::device(kGpu).dtype(dtype));
    const at::Tensor gate_up = wider.narrow(1, 0, 64);
    const auto read = [&] { ops::swiglu(gate_up); };
    EXPECT_EQ(faults_between([&] { wider[299][63].zero_(); }, read), 1);
    EXPECT_EQ(faults_between([&] { wider.select(1, 64).zero_(); }, read), 0);
    EXPECT_EQ(faults_between([&] { gate_up.sum(); }, read), 0);
  }
}

TEST(OwnKernel, RacesWithAReadOfWhatItWrites) {
  const auto ones = [] { return at::ones({9000}, kGpu); };
  const AdamWSlice slice{ones(),
                         ones(),
                         ones(),
                         ones(),
                         at::zeros({}, at::device(kGpu).dtype(at::kLong)),
                         {},
                         {},
                         ones().to(at::kBFloat16)};
  const auto update = [&] { adamw_update({&slice, 1}, {}, 0); };
  for (const at::Tensor& written : {slice.weight, slice.exp_avg, slice.exp_avg_sq, slice.cast}) {
    EXPECT_EQ(faults_between(update, [&] { written[8999].clone(); }), 1);
  }
  EXPECT_EQ(faults_between(update, [&] { slice.gradient.clone(); }), 0);
}

}  // namespace
}  // namespace shardwright::testing
