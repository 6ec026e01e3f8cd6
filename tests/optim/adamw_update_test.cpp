// These tests also run on the emulated CUDA kernels (tests/ops/emulation/).

#include "shardwright/optim/adamw_update.h"

#include <ATen/Parallel.h>

#include <limits>
#include <vector>

#include "optim/adamw_update_kernels.h"
#include "optim/streamed_update.h"
#include "support/devices.h"
#include "support/expect.h"

namespace shardwright::testing {
namespace {

using Slices = std::vector<AdamWSlice>;

/// A copy of `tensor` that starts one element past an aligned address.
at::Tensor unaligned(const at::Tensor& tensor) {
  return at::empty({tensor.numel() + 1}, tensor.options()).slice(0, 1).copy_(tensor);
}

template <typename Copy>
Slices copies_of(Slices slices, const Copy& copy) {
  for (AdamWSlice& slice : slices) {
    for (at::Tensor* tensor : {&slice.weight, &slice.gradient, &slice.exp_avg, &slice.exp_avg_sq}) {
      *tensor = copy(*tensor);
    }
    slice.step = slice.step.clone();
  }
  return slices;
}

/// What torch.optim.AdamW(fused=True) runs, in fp64 on the CPU.
Slices updated_by_torch(const Slices& given, double gradient_scale) {
  Slices slices = copies_of(
      given, [](const at::Tensor& tensor) { return tensor.cpu().to(at::kDouble, false, true); });
  for (AdamWSlice& slice : slices) {
    const AdamWSettings& settings = slice.settings;
    slice.step = slice.step.cpu() + 1;
    if (slice.weight.numel() == 0) continue;
    at::_fused_adamw_({slice.weight}, {slice.gradient * gradient_scale}, {slice.exp_avg},
                      {slice.exp_avg_sq}, {}, {slice.step.to(at::kFloat)}, settings.lr,
                      settings.beta1, settings.beta2, settings.weight_decay, settings.eps, false,
                      false);
  }
  return slices;
}

void expect_close(const Slices& actual, const Slices& expected, double tolerance) {
  for (size_t i = 0; i < actual.size(); ++i) {
    SCOPED_TRACE(i);
    EXPECT_TRUE(close(actual[i].weight, expected[i].weight, tolerance));
    EXPECT_TRUE(close(actual[i].exp_avg, expected[i].exp_avg, tolerance));
    EXPECT_TRUE(close(actual[i].exp_avg_sq, expected[i].exp_avg_sq, tolerance));
    EXPECT_TRUE(close(actual[i].step, expected[i].step, 0));
  }
}

class AdamWUpdate : public OnDevices {
 protected:
  static at::Tensor norm(double value) { return at::scalar_tensor(value, at::device(device())); }

  /// State that is rounded once, from fp32 arithmetic.
  static double state_tolerance() { return is_fp32() ? 2e-6 : 1.0 / 256; }

  /// Slices of these sizes, each with a step count and settings of its own. The rate and eps are
  /// so large that a mistake in any term shows in the weight.
  static Slices make_slices(const std::vector<int64_t>& sizes) {
    Slices slices;
    for (const int64_t size : sizes) {
      const auto index = std::ssize(slices);
      slices.push_back({random({size}),
                        random({size}),
                        random({size}),
                        random({size}).square(),
                        at::scalar_tensor(index * index, GetParam().dtype(at::kLong)),
                        {0.3, 0.8, index % 2 == 0 ? 0.999 : 0.95, 0.1, 0.2 * (index % 3)}});
    }
    return slices;
  }

  static Slices clones_of(const Slices& slices) {
    return copies_of(slices, [](const at::Tensor& tensor) { return tensor.clone(); });
  }
};

INSTANTIATE_TEST_SUITE_P(On, AdamWUpdate, OnDevices::all(), OnDevices::name);

TEST_P(AdamWUpdate, EqualsTorchOverMoreSlicesThanOneLaunchTakes) {
  std::vector<int64_t> sizes = {70001, 0, 1, 8192, 0};
  for (int64_t size = 20; size < 100; ++size) sizes.push_back(size);
  sizes.push_back(9000);
  const Slices slices = make_slices(sizes);
  const Slices by_reference = clones_of(slices);
  const Slices expected = updated_by_torch(slices, 1);
  adamw_update(slices, {}, 0);
  expect_close(slices, expected, state_tolerance());
  adamw::reference_kernels().update(by_reference, {}, 0);
  expect_close(by_reference, expected, state_tolerance());
}

TEST_P(AdamWUpdate, ClipsWithoutWritingTheGradient) {
  // The limit, and what it makes of a gradient whose norm is 5.
  for (const auto& [limit, scale] : {std::pair(1.0, 1 / (5 + 1e-6)), {9.0, 1.0}, {0.0, 1.0}}) {
    const Slices slices = make_slices({100});
    const Slices by_reference = clones_of(slices);
    const Slices expected = updated_by_torch(slices, scale);
    adamw_update(slices, norm(5), limit);
    expect_close(slices, expected, state_tolerance());
    adamw::reference_kernels().update(by_reference, norm(5), limit);
    expect_close(by_reference, expected, state_tolerance());
    EXPECT_TRUE(close(slices[0].gradient, expected[0].gradient, 0));
  }
}

TEST_P(AdamWUpdate, ChangesNothingWhenTheNormIsNotFinite) {
  const Slices slices = make_slices({100, 0, 3});
  const Slices before = clones_of(slices);
  for (const double value : {std::numeric_limits<double>::infinity(), std::nan("")}) {
    slices[0].gradient[7] = value;
    for (const double limit : {0.0, 1.0}) {
      adamw_update(slices, norm(value), limit);
      adamw::reference_kernels().update(slices, norm(value), limit);
    }
  }
  expect_close(slices, before, 0);
}

TEST_P(AdamWUpdate, GivesTheSameBitsAtAnyAlignment) {
  const Slices slices = make_slices({9001, 5});
  const Slices shifted = copies_of(slices, unaligned);
  adamw_update(slices, norm(3), 1);
  adamw_update(shifted, norm(3), 1);
  expect_close(shifted, slices, 0);
}

TEST_P(AdamWUpdate, TakesOtherDtypesInTheSameCall) {
  const auto make_in = [](at::ScalarType dtype) {
    return copies_of(make_slices({50}),
                     [&](const at::Tensor& tensor) { return tensor.to(dtype); })[0];
  };
  const Slices slices = {make_in(at::kDouble), make_in(at::kHalf), make_in(at::kFloat),
                         make_in(at::kBFloat16)};
  const Slices expected = updated_by_torch(slices, 1);
  adamw_update(slices, {}, 0);
  const std::array tolerances = {1e-12, 1.0 / 2048, 2e-6, 1.0 / 256};
  for (size_t i = 0; i < slices.size(); ++i)
    expect_close({slices[i]}, {expected[i]}, tolerances[i]);
}

TEST_P(AdamWUpdate, StochasticRoundingKeepsUpdatesThatNearestWouldLose) {
  const auto filled = [](double value) { return at::full({4096}, value, GetParam()); };
  // Each step takes 2^-11 from 1, an eighth of bf16's last place.
  const AdamWSlice nearest{
      filled(1),      filled(1), filled(0), filled(0), at::zeros({}, GetParam().dtype(at::kLong)),
      {.lr = 0x1p-11}};
  Slices slices = clones_of({nearest, nearest});
  slices[1].rounding = {.key = 7};
  for (int step = 0; step < 16; ++step) adamw_update(slices, {}, 0);
  const auto mean = [](const at::Tensor& tensor) {
    return tensor.to(at::kDouble).mean().item<double>();
  };
  // The noise of the mean has a deviation of 8e-5.
  EXPECT_NEAR(mean(slices[1].weight), 1 - 0x1p-7, 4e-4);
  EXPECT_NEAR(mean(slices[1].exp_avg_sq) / (1 - std::pow(0.999, 16)), 1, 1e-3);
  EXPECT_NEAR(mean(slices[0].weight), is_fp32() ? 1 - 0x1p-7 : 1, 1e-6);
}

TEST_P(AdamWUpdate, StochasticRoundingGoesToANeighbourAndKeepsNan) {
  Slices slices = make_slices({9001});
  slices[0].rounding = {.key = 7, .first_index = 5};
  const Slices by_reference = clones_of(slices);
  const Slices expected = updated_by_torch(slices, 1);
  adamw_update(slices, {}, 0);
  expect_close(slices, expected, 2 * state_tolerance());
  adamw::reference_kernels().update(by_reference, {}, 0);
  if (!is_fp32()) {
    EXPECT_GT(slices[0].weight.eq(by_reference[0].weight).sum().item<int64_t>(), 8990);
  }
  slices[0].gradient.fill_(std::nan(""));
  adamw_update(slices, {}, 0);
  EXPECT_TRUE(slices[0].weight.isnan().all().item<bool>());
}

// This is also what holds the host's loops and the device's kernel to the same bits.
TEST_P(AdamWUpdate, StreamingFromTheHostChangesNoBit) {
  Slices slices = make_slices({5000, 0, 3, 7001, 1, 0});
  for (AdamWSlice& slice : slices) slice.rounding = {.key = 7, .first_index = 11};
  Slices offloaded = clones_of(slices);
  const auto to_host = [](const at::Tensor& x) { return x.is_cpu() ? x : x.cpu().pin_memory(); };
  for (size_t i = 0; i < offloaded.size(); ++i) {
    AdamWSlice& slice = offloaded[i];
    slice.cast = slice.weight.to(at::kBFloat16, /*non_blocking=*/false, /*copy=*/true);
    for (at::Tensor* tensor : {&slice.exp_avg, &slice.exp_avg_sq}) *tensor = to_host(*tensor);
    if (i < 3) continue;
    for (at::Tensor* tensor : {&slice.weight, &slice.gradient, &slice.cast, &slice.step})
      *tensor = to_host(*tensor);
  }
  StreamedUpdate streamed(device(), /*slot_bytes=*/4096);
  for (const double value : {3.0, std::nan(""), 0.5}) {
    adamw_update(slices, norm(value), 1);
    const StreamedUpdate::Norm both{norm(value), norm(value).cpu(), 1};
    streamed.begin_step();
    streamed.update_on_host(std::span(offloaded).subspan(3), both);
    streamed.update_with_moments_on_host(std::span(offloaded).first(3), both);
  }
  streamed.wait();
  expect_close(offloaded, slices, 0);
  for (const AdamWSlice& slice : offloaded) {
    EXPECT_TRUE(close(slice.cast, slice.weight.to(at::kBFloat16), 0));
  }
}

// The host waits for nothing here, and a step is one chunk, so no slot's reuse orders the streams.
TEST_P(AdamWUpdate, StreamingFollowsEarlierWorkOnTheRingsMemoryAndOnTheMoments) {
  const Slices slices = make_slices({100});
  Slices offloaded = clones_of(slices);
  for (at::Tensor* moment : {&offloaded[0].exp_avg, &offloaded[0].exp_avg_sq}) {
    if (!moment->is_cpu()) *moment = moment->cpu().pin_memory();
  }
  const StreamedUpdate::Norm unit_norm{norm(1), {}, 1};
  constexpr int64_t kSlotBytes = 4 << 20;
  at::ones({kSlotBytes}, at::device(device()).dtype(at::kByte));  // the first slot gets its block
  StreamedUpdate streamed(device(), kSlotBytes);
  for (int step = 0; step < 2; ++step) {
    streamed.begin_step();
    streamed.update_with_moments_on_host(offloaded, unit_norm);
    adamw_update(slices, unit_norm.on_device, 1);
  }
  streamed.wait();
  expect_close(offloaded, slices, 0);
}

TEST_P(AdamWUpdate, SumOfSquaresIsExactToFp64AndRepeatsItsBits) {
  std::vector<at::Tensor> tensors = {random({70001}), random({0}), random({9}).to(at::kDouble),
                                     random({9}).to(at::kHalf)};
  for (int64_t size = 1; size <= 210; ++size) tensors.push_back(random({size}));
  const at::Tensor total = sum_of_squares(tensors, device());
  EXPECT_EQ(total.device(), device());
  EXPECT_TRUE(close(total, at::cat(tensors).square().sum(), 1e-13));

  const std::vector<at::Tensor> large = {random({200001})};
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const at::Tensor alone = sum_of_squares(large, device());
  at::set_num_threads(3);
  EXPECT_TRUE(at::equal(sum_of_squares({unaligned(large[0])}, device()), alone));
  at::set_num_threads(threads);
}

TEST_P(AdamWUpdate, SumOfSquaresAtTheExtremes) {
  const auto of = [](double value) {
    return sum_of_squares({at::full({40}, value, GetParam())}, device()).item<double>();
  };
  EXPECT_EQ(of(0x1p100), 40 * 0x1p200);
  EXPECT_EQ(of(0x1p-100), 40 * 0x1p-200);
  EXPECT_TRUE(std::isnan(of(std::nan(""))));
  EXPECT_EQ(sum_of_squares({}, device()).item<double>(), 0);
}

TEST(AdamWArguments, ABadSliceIsNamedBeforeAnyIsUpdated) {
  const auto make = [] {
    return AdamWSlice{at::ones(4), at::ones(4), at::zeros(4), at::zeros(4),
                      at::zeros({}, at::kLong)};
  };
  for (const at::Tensor& gradient :
       {at::ones(3), at::ones(4, at::kBFloat16), at::ones(1).expand(4)}) {
    Slices slices = {make(), make()};
    slices[1].gradient = gradient;
    EXPECT_THAT(error_of<Error>([&] { adamw_update(slices, {}, 0); }),
                ::testing::HasSubstr("slice 1"));
    expect_close(slices, {make(), make()}, 0);
  }
}

}  // namespace
}  // namespace shardwright::testing
