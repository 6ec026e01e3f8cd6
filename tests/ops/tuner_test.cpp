// The choices that are made by timing.

#include "ops/tuner.h"

#include "ops/compare.h"
#include "ops/kernels.h"
#include "ops/products.h"
#include "shardwright/base/log.h"

namespace shardwright::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

struct Log {
  Log() {
    set_log_sink([this](LogLevel level, std::string_view message) {
      (level == LogLevel::warning ? warnings : notes).emplace_back(message);
    });
  }
  Log(const Log&) = delete;
  Log& operator=(const Log&) = delete;
  ~Log() { set_log_sink(nullptr); }

  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

TEST(Tuner, ACandidateThatIsWrongOrThrowsLosesHoweverFastItIs) {
  double clock = 0;
  ops::Tuner tuner([&](at::Device /*device*/, const std::function<void()>& work) {
    clock = 0;
    work();
    return clock;
  });
  const auto takes = [&](double seconds, double value) {
    return [&clock, seconds, value] {
      clock += seconds;
      return Tensors{at::full({4}, value)};
    };
  };
  const Log log;
  const size_t winner = tuner.fastest({}, at::kCPU, [&] {
    return ops::Tuner::Contest{"it",
                               {{"trusted", takes(3, 1)},
                                {"wrong", takes(1, 1.1)},
                                {"NaN", takes(1, std::nan(""))},
                                {"broken", []() -> Tensors { throw Error("no plan"); }},
                                {"right", takes(2, 1.001)}}};
  });
  EXPECT_EQ(winner, 4);
  EXPECT_THAT(log.warnings, ElementsAre(HasSubstr("cannot use wrong"), HasSubstr("cannot use NaN"),
                                        "it cannot use broken: no plan"));
}

class Tuned : public OperatorTest {};

INSTANTIATE_TEST_SUITE_P(On, Tuned, OnDevices::all(), OnDevices::name);

// The tuner compares each algorithm with ATen, and would warn of one that was described wrongly.
TEST_P(Tuned, EveryAlgorithmMultipliesEveryLayout) {
  const Log log;
  for (int layout = 0; layout < 4; ++layout) {
    const at::Tensor left =
        layout % 2 == 0 ? random({24, 56}).narrow(1, 8, 40) : random({40, 24}).t();
    const at::Tensor right = layout / 2 == 0 ? random({40, 16}) : random({16, 40}).t();
    const at::Tensor expected = left.to(at::kCPU, at::kDouble).mm(right.to(at::kCPU, at::kDouble));
    const at::Tensor total = at::ones({24, 16}, GetParam().dtype(at::kFloat));
    ops::write_product(total, ops::Write::kAdd, {left, right, {}, 0.5, /*tuned=*/true});
    EXPECT_TRUE(close(total, 1 + expected / 2));
    const at::Tensor bias = random({16});
    EXPECT_TRUE(close(ops::new_product({left, right, bias, 1, /*tuned=*/true}),
                      expected + bias.cpu(), tolerance()));
  }
  EXPECT_THAT(log.warnings, IsEmpty());
  EXPECT_EQ(log.notes.size(), device().is_cuda() && !is_fp32() ? 8 : 0);
}

TEST_P(Tuned, SwigluIsTheSameWhicheverKernelMakesIt) {
  const Log log;
  expect_same(
      [](const Tensors& in) {
        at::Tensor gated;
        const at::Tensor gate_up =
            ops::linear(in[0], in[1].chunk(2), {}, {.tuned = true, .gated = &gated});
        return Tensors{ops::swiglu(gate_up, ops::Amax::kSkip, gated)};
      },
      [](const Tensors& in) {
        const Tensors halves = at::linear(in[0], in[1]).chunk(2, 1);
        return Tensors{at::silu(halves[0]) * halves[1]};
      },
      {random({19, 32}), random({48, 32}) / 4});
  EXPECT_THAT(log.warnings, IsEmpty());
  if (device().is_cuda() && !is_fp32()) {
    EXPECT_THAT(log.notes, Contains(HasSubstr("one kernel")));
  }
}

}  // namespace
}  // namespace shardwright::testing
