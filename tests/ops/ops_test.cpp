// The operators built on ATen's own kernels, and what all operators promise about work and memory.

#include "ops/ops.h"

#include <ATen/record_function.h>

#include <limits>
#include <map>

#include "ops/compare.h"

namespace shardwright::testing {
namespace {

using ::testing::HasSubstr;

/// Counts the ATen operators that this thread calls, and its backward passes.
class Calls {
 public:
  Calls() {
    counts().clear();
    handle_ = at::addThreadLocalCallback(at::RecordFunctionCallback(
        [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
          ++counts()[call.name()];
          return nullptr;
        }));
  }
  Calls(const Calls&) = delete;
  Calls& operator=(const Calls&) = delete;
  ~Calls() { at::removeCallback(handle_); }

  int of(const std::string& name) const { return counts()["aten::" + name]; }
  int products() const { return of("mm") + of("addmm") + of("addmm_"); }

 private:
  static std::map<std::string, int>& counts() {
    static std::map<std::string, int> counts;
    return counts;
  }

  at::CallbackHandle handle_;
};

class Operator : public OperatorTest {
 protected:
  /// Attention on q, k and v that are slices of one projection, as in a decoder.
  static void expect_attention(const std::vector<int64_t>& lengths, int64_t kv_heads,
                               int64_t window);
};

INSTANTIATE_TEST_SUITE_P(On, Operator, OnDevices::all(), OnDevices::name);

TEST_P(Operator, LinearWithSeparateAndAdjacentWeights) {
  const Function plain = [](const Tensors& in) { return Tensors{at::linear(in[0], in[1], in[2])}; };
  for (const bool adjacent : {true, false}) {
    const auto parts = [&](const at::Tensor& whole) {
      Tensors result = whole.split_with_sizes({8, 3, 5});
      if (!adjacent) result[1] = result[1].clone();
      return result;
    };
    expect_same(
        [&](const Tensors& in) { return Tensors{ops::linear(in[0], parts(in[1]), parts(in[2]))}; },
        plain, {random({6, 24}), random({16, 24}), random({16})});
  }
}

/// Parameters as the engine makes them: each with a storage of its own over borrowed memory.
Tensors parameters_over(const Tensors& memory) {
  Tensors parameters;
  for (const at::Tensor& part : memory) {
    parameters.push_back(at::from_blob(part.data_ptr(), part.sizes()).requires_grad_());
  }
  return parameters;
}

TEST(Linear, AdjacentWeightsAndTheirGradientsAreNeverCopied) {
  const at::Tensor whole = at::randn({9, 4});
  const Tensors weights = parameters_over(whole.split(3));
  const at::Tensor x = at::randn({5, 4}).requires_grad_();
  const at::Tensor seed = at::randn({5, 9});
  const Calls calls;
  ops::linear(x, weights).backward(seed);
  EXPECT_EQ(calls.products(), 3);
  EXPECT_EQ(calls.of("cat") + calls.of("copy_"), 0);
  EXPECT_EQ(weights[2].grad().data_ptr<float>(), weights[0].grad().data_ptr<float>() + 24);
}

TEST(Linear, FollowsWeightsThatMoveBeforeBackward) {
  const at::Tensor whole = at::randn({6, 4});
  const at::Tensor original = whole.clone();
  const Tensors weights = parameters_over(whole.split(3));
  const at::Tensor x = at::randn({5, 4}).requires_grad_();
  const at::Tensor y = ops::linear(x, weights);

  const at::Tensor swapped = whole.roll(3, 0);
  weights[0].storage().set_data_ptr_noswap({swapped[3].data_ptr(), at::kCPU});
  weights[1].storage().set_data_ptr_noswap({swapped[0].data_ptr(), at::kCPU});
  whole.fill_(std::nan(""));
  const at::Tensor seed = at::randn({5, 6});
  y.backward(seed);
  EXPECT_TRUE(close(x.grad(), seed.mm(original)));
}

TEST(Linear, FrozenPartsGetNoGradientAndCostNoProduct) {
  const at::Tensor x = at::randn({5, 4});
  const at::Tensor seed = at::randn({5, 6});
  for (int trained = 1; trained < 64; ++trained) {
    Tensors parts;
    for (int i = 0; i < 6; ++i) {
      parts.push_back(
          (i < 3 ? at::randn({2, 4}) : at::randn({2})).requires_grad_((trained >> i & 1) != 0));
    }
    const at::Tensor y = ops::linear(x, {parts.data(), 3}, {parts.data() + 3, 3});
    const Calls calls;
    y.backward(seed);
    const int weights = trained & 7;
    EXPECT_EQ(calls.products(), weights == 0b101 ? 2 : std::min(weights, 1));
    for (int i = 0; i < 6; ++i) {
      const at::Tensor columns = seed.narrow(1, i % 3 * 2, 2);
      ASSERT_EQ(parts[i].grad().defined(), parts[i].requires_grad());
      if (!parts[i].requires_grad()) continue;
      EXPECT_TRUE(close(parts[i].grad(), i < 3 ? columns.t().mm(x) : columns.sum(0)));
    }
  }
}

/// Softmax over one masked matrix of all the tokens.
at::Tensor plain_attention(const Tensors& qkv, const std::vector<int64_t>& lengths,
                           int64_t window) {
  const int64_t group = qkv[0].size(1) / qkv[1].size(1);
  const at::Tensor document = at::repeat_interleave(at::tensor(lengths));
  const at::Tensor position = at::arange(document.size(0));
  const at::Tensor back = position.unsqueeze(1) - position;
  at::Tensor hidden = (document.unsqueeze(1) != document) | (back < 0);
  if (window > 0) hidden |= back >= window;
  const at::Tensor scores =
      at::einsum("qhd,khd->hqk", {qkv[0], qkv[1].repeat_interleave(group, 1)}) /
      std::sqrt(qkv[0].size(2));
  const at::Tensor weights =
      scores.masked_fill(hidden, -std::numeric_limits<double>::infinity()).softmax(2);
  return at::einsum("hqk,khd->qhd", {weights, qkv[2].repeat_interleave(group, 1)});
}

void Operator::expect_attention(const std::vector<int64_t>& lengths, int64_t kv_heads,
                                int64_t window) {
  SCOPED_TRACE(fmt::format("lengths {}, {} key heads, window {}", lengths, kv_heads, window));
  const auto split = [&](const Tensors& in) {
    return in[0].split_with_sizes({4, kv_heads, kv_heads}, 1);
  };
  expect_same(
      [&](const Tensors& in) {
        const Tensors qkv = split(in);
        return Tensors{ops::attention(qkv[0], qkv[1], qkv[2], {lengths, device()}, window)};
      },
      [&](const Tensors& in) { return Tensors{plain_attention(split(in), lengths, window)}; },
      {random({c10::sum_integers(lengths), 4 + 2 * kv_heads, 64})});
}

TEST_P(Operator, AttentionKeepsDocumentsApart) {
  expect_attention({128, 128}, 2, 0);
  expect_attention({128}, 4, 0);
  expect_attention({3, 70, 1, 5}, 2, 0);
  expect_attention({1, 1, 1}, 1, 0);
}

TEST_P(Operator, AttentionInAWindow) {
  for (const int64_t window : {1, 4, 8, 9}) expect_attention({9, 3, 5}, 2, window);
  expect_attention({128, 128}, 1, 50);
}

TEST(Attention, NeverStoresTheScoresOnTheCpu) {
  const at::Tensor q = at::randn({12, 4, 8}).requires_grad_();
  const at::Tensor kv = at::randn({12, 2, 8});
  const Calls calls;
  ops::attention(q, kv, kv, {{4, 4, 4}, at::kCPU}, 0);
  ops::attention(q, kv, kv, {{5, 7}, at::kCPU}, 6);
  EXPECT_EQ(calls.of("_scaled_dot_product_flash_attention_for_cpu"), 3);
}

TEST_P(Operator, DocumentsHoldTheirOffsets) {
  const ops::Documents documents({3, 1, 5}, device());
  EXPECT_EQ(documents.offsets.device(), device());
  EXPECT_TRUE(close(documents.offsets, at::tensor({0, 3, 4, 9}), 0));
}

TEST_P(Operator, NoTokensGiveEveryWeightAZeroGradient) {
  const Tensors weights = as_leaves({random({8}), random({24, 8}), random({10, 4})}, GetParam());
  const at::Tensor none = at::empty({0, 8}, GetParam());
  const at::Tensor normed = ops::add_rms_norm(none, none, weights[0], 1e-5).normed;
  const Tensors qkv = ops::linear(normed, {weights[1]}).view({0, 3, 8}).split(1, 1);
  const at::Tensor angles = at::empty({0, 4}, at::device(device()));
  const at::Tensor mixed =
      ops::attention(ops::rope(qkv[0], {angles, angles}), qkv[1], qkv[2], {{}, device()}, 0);
  const ops::HeadLoss head = ops::head_loss(ops::swiglu(mixed.flatten(1)), weights[2],
                                            at::empty({0}, GetParam().dtype(at::kLong)), 1);
  head.loss.backward();
  EXPECT_EQ(head.loss.item<float>(), 0);
  EXPECT_EQ(head.correct.item<int64_t>(), 0);
  for (const at::Tensor& weight : weights)
    EXPECT_TRUE(close(weight.grad(), at::zeros_like(weight)));
}

TEST(HeadLoss, MakesOnlyTheGradientsThatAreNeeded) {
  const auto products = [](bool hidden_trains, bool weight_trains) {
    const at::Tensor hidden = at::randn({4, 8}).requires_grad_(hidden_trains);
    const at::Tensor weight = at::randn({10, 8}).requires_grad_(weight_trains);
    const Calls calls;
    ops::head_loss(hidden, weight, at::arange(4), 1);
    return calls.products();
  };
  EXPECT_EQ(products(true, true), 3);
  EXPECT_EQ(products(true, false), 2);
  EXPECT_EQ(products(false, true), 2);
  const at::AutoGradMode no_gradients(false);
  EXPECT_EQ(products(true, true), 1);
}

TEST(HeadLoss, BackwardHandsOverTheGradientAndCanRepeat) {
  const at::Tensor hidden = at::randn({4, 8});
  const at::Tensor weight = at::randn({10, 8}).requires_grad_();
  const auto loss = [&] { return ops::head_loss(hidden, weight, at::arange(4), 1).loss; };
  const at::Tensor first = loss();
  const Calls calls;
  first.backward();
  EXPECT_EQ(calls.of("mul") + calls.of("copy_"), 0);

  const at::Tensor once = weight.grad().clone();
  weight.mutable_grad().reset();
  const at::Tensor again = loss();
  for (int pass = 0; pass < 3; ++pass) again.backward({}, /*retain_graph=*/true);
  EXPECT_TRUE(close(weight.grad(), 3 * once));
}

TEST_P(Operator, RecomputeGivesTheSameGradientBits) {
  const Tensors weights = as_leaves({random({16}), random({32, 16})}, GetParam());
  const at::Tensor x = random({5, 16});
  int runs = 0;
  const ops::Block block = [&](const Tensors& in) {
    ++runs;
    const ops::Normed normed = ops::add_rms_norm(in[0], in[1], weights[0], 1e-5);
    return Tensors{ops::swiglu(ops::linear(normed.normed, {weights[1]})), normed.sum};
  };
  const auto gradients = [&](const Function& layer) {
    layer(layer({x, {}}))[0].sum().backward();
    return Tensors{std::move(weights[0].mutable_grad()), std::move(weights[1].mutable_grad())};
  };
  const Tensors expected = gradients(block);
  const Tensors actual = gradients([&](const Tensors& in) { return ops::recompute(block, in); });
  EXPECT_EQ(runs, 2 + 4);
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(close(actual[i], expected[i], 0));
}

TEST(Recompute, KeepsNoActivationAndTakesUndefinedAndIntegerTensors) {
  const at::Tensor x = at::tensor({1.0, 2.0, 3.0}).requires_grad_();
  at::Tensor activation;
  const Tensors outputs = ops::recompute(
      [&](const Tensors& in) {
        activation = in[1].index_select(0, in[2]);
        return Tensors{in[0], activation.square(), in[2] + 1};
      },
      {{}, x, at::tensor({2, 0}, at::kLong)});
  EXPECT_EQ(activation.use_count(), 1);
  EXPECT_FALSE(outputs[0].defined());
  outputs[1].sum().backward();
  EXPECT_TRUE(close(x.grad(), at::tensor({2.0, 0.0, 6.0})));
}

TEST(Operators, RefuseArgumentsThatAKernelWouldMisread) {
  const at::Tensor x = at::zeros({3, 8});
  const at::Tensor heads = at::zeros({3, 2, 8});
  const at::Tensor table = at::zeros({3, 4}, at::kBFloat16);
  const std::map<std::string, std::function<void()>> mistakes = {
      {"the weight must be Float [8] on cpu, but is Float [1]",
       [&] { ops::add_rms_norm(x, {}, at::ones(1), 0); }},
      {"the residual must be Float [3, 8]", [&] { ops::add_rms_norm(x, x[0], x[0], 0); }},
      {"the table must be Float [3, 4] on cpu, but is BFloat16",
       [&] {
         ops::rope(heads, {table, table});
       }},
      {"[tokens, 2 * width], but is [8, 3]", [&] { ops::swiglu(x.t()); }},
      {"a weight must be Float [8, 8]",
       [&] {
         ops::linear(x, {x, x.t()});
       }},
      {"2 weights and 1 biases",
       [&] {
         ops::linear(x, {x, x}, {x[0]});
       }},
      {"the labels must be Long [3]", [&] { ops::head_loss(x, x, at::arange(2), 1); }},
      {"have 4 tokens, but q has 3",
       [&] {
         ops::attention(heads, heads, heads, {{4}, at::kCPU}, 0);
       }},
      {"but have [2, 0]", [&] {
         (void)ops::Documents({2, 0}, at::kCPU);
       }}};
  for (const auto& [message, mistake] : mistakes)
    EXPECT_THAT(error_of<Error>(mistake), HasSubstr(message));
}

}  // namespace
}  // namespace shardwright::testing
