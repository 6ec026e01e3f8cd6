// What cannot be seen from outside the command. tests/python compares it with transformers.

#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>

#include "blocks/linear.h"
#include "models/decoder.h"
#include "models/export.h"
#include "models/weights.h"
#include "parallel/context_heads.h"
#include "session/batch.h"
#include "support/expect.h"
#include "support/ranks.h"
#include "support/temp_dir.h"

namespace shardwright::testing {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;

const std::string kConfig = R"({"model_type": "llama", "vocab_size": 21, "hidden_size": 16,
    "intermediate_size": 9, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "initializer_range": 0.5})";

/// Its widths suit FP8, and no two are equal.
constexpr int64_t kHidden = 48;
constexpr int64_t kMlp = 80;
constexpr int64_t kHeads = 4;
constexpr int64_t kKvHeads = 1;
constexpr int64_t kHeadDim = 8;

std::string wide_config(const std::string& model_type, int layers = 2) {
  return fmt::format(R"({{"model_type": "{}", "vocab_size": 21, "hidden_size": {},
      "intermediate_size": {}, "num_hidden_layers": {}, "num_attention_heads": {},
      "num_key_value_heads": {}, "head_dim": {}, "tie_word_embeddings": true, "pad_token_id": null,
      "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1,
      "topk_group": 1, "shared_expert_intermediate_size": 16, "first_k_dense_replace": 0,
      "full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
      "linear_key_head_dim": 8, "linear_value_head_dim": 10, "q_lora_rank": 16, "kv_lora_rank": 32,
      "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 12}})",
                     model_type, kHidden, kMlp, layers, kHeads,
                     model_type == "deepseek_v3" ? kHeads : kKvHeads, kHeadDim);
}

/// A decoder with random weights, whose ranks share each sequence.
struct Model {
  explicit Model(const ModelOptions& options = {}, const std::string& config = kConfig)
      : decoder({config}), weights(engine, decoder.describe(options.lora), options) {
    decoder.bind(weights, options);
    decoder.fill(1);
    for (const WeightInfo& weight : weights_in(weights.description(), WeightSet::adapter)) {
      const at::Tensor& shard = weights.at(weight.name).shard();
      shard.copy_(at::arange(shard.numel()).sin().view_as(shard) / 8);
    }
  }

  Batch batch_of(const std::vector<Ids>& documents) const {
    Sample sample{};
    for (const Ids& ids : documents) sample.rows.push_back({ids});
    return BatchMaker(flat_mesh().group(), weights.description(), world().device, /*seed=*/1)
        .make({rows_of({&sample, 1})});
  }

  at::Tensor loss(const Batch& batch) {
    return decoder.forward(batch, [&](const at::Tensor& hidden, const ops::Head& head) {
      return ops::head_loss(hidden, head, batch.labels, 1, {.starts_backward = true}).loss;
    });
  }

  /// Of the batch's predictors.
  at::Tensor hidden_states(const Batch& batch) {
    return decoder.forward(batch,
                           [](const at::Tensor& hidden, const ops::Head&) { return hidden; });
  }

  Engine engine{flat_mesh()};
  Decoder decoder;
  ShardedWeights weights;
};

/// Every rank's rows, at their places in the batch. Rows of `values` belong to the tokens `at`.
at::Tensor assemble(const Batch& batch, const at::Tensor& values, const at::Tensor& at,
                    int64_t tokens) {
  const at::Tensor places =
      at::tensor(batch.split->own_tokens()).to(world().device).index_select(0, at);
  const at::Tensor all =
      values.new_zeros({tokens, values.size(1)}).index_copy(0, places, values.detach());
  flat_mesh().group().all_reduce(all, "assemble").wait();
  return all.cpu();
}

at::Tensor every_token(const Batch& batch) {
  return at::arange(batch.tokens.numel(), batch.tokens.options());
}

std::vector<int64_t> list_of(const at::Tensor& column) {
  return {column.data_ptr<int64_t>(), column.data_ptr<int64_t>() + column.numel()};
}

TEST(Batch, PositionsRestartAndNoTargetCrossesABoundary) {
  const Batch batch = Model().batch_of({{1, 2, 3}, {4, 5, 6, 7, 8}});
  EXPECT_THAT(list_of(assemble(batch, batch.positions.unsqueeze(1), every_token(batch), 8)),
              ElementsAre(0, 1, 2, 0, 1, 2, 3, 4));
  EXPECT_THAT(list_of(assemble(batch, batch.labels.unsqueeze(1), batch.predictors, 8)),
              ElementsAre(2, 3, 0, 5, 6, 7, 8, 0));
}

TEST(Batch, AnyLengthKeepsAllItsTargetsAtTheirPlaces) {
  for (const int length : {8, 7}) {
    Ids ids{1, 2, 3, 4, 5, 6, 7, 8};
    ids.resize(length);
    const Batch batch = Model().batch_of({ids});
    std::vector<int64_t> expected(ids.begin() + 1, ids.end());
    expected.push_back(0);
    EXPECT_EQ(list_of(assemble(batch, batch.labels.unsqueeze(1), batch.predictors, length)),
              expected);
  }
}

TEST(Batch, PaddingFitsEveryStepWithinItsRoom) {
  const BatchMaker maker({}, Architecture::parse(kConfig).description, world().device, 0);
  const StepSize room{.tokens = 90, .targets = 80, .documents = 30, .longest = 5};
  const Batch empty = maker.make_padded({}, room, 1);
  EXPECT_EQ(empty.weights.sum().item<double>(), 0);
  for (const auto& [count, length] : {std::pair(30, 3), {18, 5}, {1, 2}}) {
    const Ids ids(length, 1);
    const Sample sample{0, std::vector<Row>(count, {ids})};
    const Batch batch =
        maker.make_padded({rows_of({&sample, 1})}, room, 1.0 / (count * (length - 1)));
    EXPECT_NEAR(batch.weights.sum().item<double>(), 1, 1e-6);
    EXPECT_EQ(batch.tokens.sizes(), empty.tokens.sizes());
    EXPECT_EQ(batch.labels.numel(), room.targets);
    EXPECT_EQ(batch.lengths.size(), empty.lengths.size());
  }
}

TEST(Decoder, PackedDocumentsDoNotSeeEachOther) {
  Model model;
  const at::NoGradGuard no_grad;
  const auto states = [&](int32_t first_token) {
    const Batch batch = model.batch_of({{first_token, 2, 3}, {4, 5, 6, 7, 8}});
    return assemble(batch, model.hidden_states(batch), batch.predictors, 8);
  };
  const at::Tensor before = states(1);
  const at::Tensor after = states(9);
  EXPECT_TRUE(close(after.slice(0, 3), before.slice(0, 3), 0));
  EXPECT_FALSE(close(after[1], before[1], 1e-3));
}

TEST(Decoder, RotaryTablesAreFp32) {
  const at::Tensor positions = at::arange(4090, 4098);
  const ops::RotaryTable table =
      Architecture::parse(kConfig).rotaries.front().table({.positions = positions});
  EXPECT_EQ(table.cos.scalar_type(), at::kFloat);
  EXPECT_TRUE(close(table.cos.select(1, 0), positions.to(at::kDouble).cos()));
}

TEST(Decoder, AFrozenBaseStaysInTheComputeDtypeAndGetsNoGradient) {
  Model model({.sharding = {.compute_dtype = at::kBFloat16},
               .lora = {.rank = 2, .alpha = 4},
               .recompute = Recompute::full});
  model.loss(model.batch_of({{1, 2, 3, 4}})).backward();
  for (const WeightInfo& weight : model.weights.description().weights) {
    const ShardedParameter& parameter = model.weights.at(weight.name);
    EXPECT_EQ(parameter.shard().scalar_type(), weight.is_adapter() ? at::kFloat : at::kBFloat16);
    EXPECT_EQ(parameter.gradient().defined(), weight.is_adapter()) << weight.name;
  }
}

Ids counting_ids(int length) {
  Ids ids(length);
  for (int i = 0; i < length; ++i) ids[i] = i * i % 21;
  return ids;
}

std::vector<at::Tensor> gradients_of(const ModelOptions& options, const std::string& config,
                                     bool keeps_fp8_casts = false) {
  Model model(options, config);
  model.decoder.keep_casts(keeps_fp8_casts);
  model.engine.poison_released_buffers();
  for (const int length : {9, 14}) {
    model.loss(model.batch_of({counting_ids(length), {3, 1, 2}})).backward();
  }
  std::vector<at::Tensor> gradients;
  for (const ShardedParameter* parameter : model.engine.parameters()) {
    if (parameter->requires_grad()) gradients.push_back(parameter->gradient().clone());
  }
  return gradients;
}

TEST(Decoder, SelectiveRecomputeChangesNoGradient) {
  const WrapPolicy small_units{{"Attention", "MLP", "Embedding"}};
  const ShardOptions bf16{.compute_dtype = at::kBFloat16};
  const std::map<std::string, ModelOptions> cases = {
      {"plain", {}},
      {"small units", {.wrap_policy = small_units}},
      {"LoRA", {.lora = {.rank = 2, .alpha = 4, .targets = {"v_proj", "layers.1.mlp.down_proj"}}}},
      {"dropout", {.wrap_policy = small_units, .lora = {.rank = 2, .alpha = 4, .dropout = 0.3}}},
      {"FP8", {.sharding = bf16, .fp8 = world().device.is_cpu()}}};
  for (const std::string model_type : {"llama", "qwen3"}) {
    for (auto [name, options] : cases) {
      SCOPED_TRACE(fmt::format("{}, {}", model_type, name));
      const std::vector<at::Tensor> expected = gradients_of(options, wide_config(model_type));
      options.recompute = Recompute::selective;
      const std::vector<at::Tensor> actual = gradients_of(options, wide_config(model_type));
      // A GPU's attention sums in another order each time.
      const double tolerance = world().device.is_cpu() ? 0 : 4.0 / 256;
      for (size_t i = 0; i < expected.size(); ++i)
        EXPECT_TRUE(close(actual[i], expected[i], tolerance));
    }
  }
}

/// While it lives, it is the CPU's allocator.
class CountedMemory : public c10::Allocator {
 public:
  CountedMemory() { c10::SetCPUAllocator(this); }
  CountedMemory(const CountedMemory&) = delete;
  CountedMemory& operator=(const CountedMemory&) = delete;
  ~CountedMemory() override { c10::SetCPUAllocator(before_); }

  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(mutex);
    void* data = c10::alloc_cpu(bytes);
    sizes[data] = static_cast<int64_t>(bytes);
    largest = std::max(largest, sizes[data]);
    return {data, data, raw_deleter(), at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      const std::scoped_lock lock(mutex);
      sizes.erase(data);
      c10::free_cpu(data);
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static int64_t held() {
    const std::scoped_lock lock(mutex);
    int64_t total = 0;
    for (const auto& [data, bytes] : sizes) total += bytes;
    return total;
  }

  static inline int64_t largest = 0;

 private:
  static inline std::mutex mutex;
  static inline std::map<void*, int64_t> sizes;
  c10::Allocator* before_ = c10::GetCPUAllocator();
};

class DecoderMemory : public ::testing::Test {
 protected:
  void SetUp() override {
    if (world().size > 1 || !world().device.is_cpu()) GTEST_SKIP() << "needs one rank on the CPU";
  }

  /// What one more layer keeps of one more token between forward and backward.
  static int64_t bytes_kept(const ModelOptions& options, const std::string& model_type = "llama") {
    const auto held = [&](int layers, int tokens) {
      Model model(options, wide_config(model_type, layers));
      const Batch batch = model.batch_of({counting_ids(tokens)});
      const int64_t before = CountedMemory::held();
      const at::Tensor states = model.hidden_states(batch);
      return CountedMemory::held() - before;
    };
    return (held(3, 32) - held(3, 16) - held(2, 32) + held(2, 16)) / 16;
  }

  CountedMemory memory_;
};

TEST_F(DecoderMemory, ALayerKeepsWhatTheDocsSay) {
  constexpr int64_t kQ = kHeads * kHeadDim;
  constexpr int64_t kK = kKvHeads * kHeadDim;
  constexpr int64_t kSelective = 2 * (2 * kHidden + 2 * kQ + 2 * kK + 2 * kMlp) + 4 * (2 + kHeads);
  constexpr int64_t kCheap = 2 * kHidden + kMlp;
  constexpr int64_t kHeadNorms = 4 * (kHeads + kKvHeads);
  ModelOptions options{.sharding = {.compute_dtype = at::kBFloat16}};
  EXPECT_EQ(bytes_kept(options), kSelective + 2 * kCheap);
  EXPECT_EQ(bytes_kept(options, "qwen3"), kSelective + 2 * kCheap + kHeadNorms + 2 * (kQ + kK));
  options.fp8 = true;
  EXPECT_EQ(bytes_kept(options), kSelective + kCheap);
  options.recompute = Recompute::selective;
  EXPECT_EQ(bytes_kept(options), kSelective);
  options.fp8 = false;
  EXPECT_EQ(bytes_kept(options), kSelective);
  EXPECT_EQ(bytes_kept(options, "qwen3"), kSelective + kHeadNorms);
  options.lora = {.rank = 3, .alpha = 1, .dropout = 0.5};
  EXPECT_EQ(bytes_kept(options), kSelective + 2 * options.lora.rank * 7);
  options.recompute = Recompute::full;
  EXPECT_EQ(bytes_kept(options), 2 * kHidden);
}

TEST_F(DecoderMemory, EachBlockKeepsWhatItsCostSays) {
  constexpr int64_t kTokens = 64;
  const LoraConfig lora{.rank = 3, .alpha = 1};
  const LoraConfig dropped{
      .rank = 3, .alpha = 1, .dropout = 0.5, .targets = {"v_proj", "down_proj"}};
  const std::vector<std::pair<LoraConfig, Runtime>> cases{
      {{}, {}},
      {{}, {.selective = true}},
      {{}, {.fp8 = true}},
      {{}, {.tiled_mlp = true}},
      {lora, {.selective = true, .tiled_mlp = true}},
      {lora, {}},
      {lora, {.selective = true}},
      {dropped, {}},
      {dropped, {.selective = true}}};
  const at::TensorOptions bf16 = at::dtype(at::kBFloat16);
  for (const std::string& family : native_families()) {
    for (auto [adapters, runtime] : cases) {
      if (adapters.dropout > 0 && family != "llama" && family != "qwen3") continue;
      const Architecture model = Architecture::parse(wide_config(family), adapters);
      for (const WeightInfo& weight : model.description.weights)
        runtime.weights.push_back(
            at::randn(weight.shape, bf16).set_requires_grad(model.description.trains(weight)));
      const Ids ids = counting_ids(kTokens);
      const Sample sample{0, {{ids}}};
      const Batch batch =
          BatchMaker({}, model.description, at::kCPU, 0).make({rows_of({&sample, 1})});
      const Inputs inputs{&runtime, batch, std::vector(2, model.rotaries.front().table(batch)),
                          std::make_shared<ops::HeadExchange>(*batch.split)};
      const Load load{.tokens = kTokens,
                      .hidden_size = kHidden,
                      .item = 2,
                      .selective = runtime.selective,
                      .tiled_mlp = runtime.tiled_mlp,
                      .fp8 = runtime.fp8};
      const at::Tensor x = at::randn({kTokens, kHidden}, bf16).requires_grad_();
      for (const Residual& part : {model.layers[0][0], model.layers[0][1], model.layers[1][0]}) {
        SCOPED_TRACE(fmt::format("{}, {}, rank {}, dropout {}, selective {}, tiled {}, FP8 {}",
                                 family, part.block->path(), adapters.rank, adapters.dropout,
                                 runtime.selective, runtime.tiled_mlp, runtime.fp8));
        const auto run = [&] {
          return part.block->forward(part.norm->forward(x, x, inputs).normed, inputs);
        };
        run();  // which makes the keys of dropout
        const int64_t before = CountedMemory::held();
        const at::Tensor result = run();
        const auto held = static_cast<double>(CountedMemory::held() - before - load.hidden_bytes());
        int64_t kept = part.norm->cost(load).kept;
        for (const auto& block : model.description.blocks)
          kept += is_within(block->path(), part.block->path()) ? block->cost(load).kept : 0;
        // FP8's scales are a few bytes, as are the experts' ends.
        EXPECT_NEAR(static_cast<double>(kept), held, 64);
      }
    }
  }
}

TEST_F(DecoderMemory, NoMatrixHasAGradientOutsideItsFinalBuffer) {
  Model model({}, wide_config("llama"));
  const Batch batch = model.batch_of({{1, 2, 3}});
  model.loss(batch).backward();
  CountedMemory::largest = 0;
  model.loss(batch).backward();
  constexpr int64_t kTableBytes = kHidden * 21 * 4;  // it is smaller than any GEMM's weights
  EXPECT_LT(CountedMemory::largest, kTableBytes);
}

TEST(Decoder, KeptFp8CastsChangeNoGradient) {
  if (error_of([] { ops::check_fp8_device(world().device); }).starts_with("FP8"))
    GTEST_SKIP() << "no FP8";
  for (const Recompute recompute : {Recompute::none, Recompute::full}) {
    const ModelOptions options{
        .sharding = {.compute_dtype = at::kBFloat16}, .recompute = recompute, .fp8 = true};
    const std::vector<at::Tensor> expected = gradients_of(options, wide_config("llama"));
    const std::vector<at::Tensor> actual =
        gradients_of(options, wide_config("llama"), /*keeps_fp8_casts=*/true);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(close(actual[i], expected[i], world().device.is_cpu() ? 0 : 4.0 / 256));
    }
  }
}

TEST(Decoder, Fp8FindsEachGradientsAmaxOnlyWhereItIsMade) {
  if (!world().device.is_cpu()) GTEST_SKIP() << "it counts the calls of the CPU's reference";
  Model model({.sharding = {.compute_dtype = at::kBFloat16},
               .recompute = Recompute::selective,
               .fp8 = true},
              wide_config("llama"));
  const at::Tensor loss = model.loss(model.batch_of({{1, 2, 3, 4}}));
  static int passes = 0;
  passes = 0;
  const at::CallbackHandle counting = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        passes += call.name() == std::string_view("aten::max") ? 1 : 0;
        return nullptr;
      }));
  loss.backward();
  at::removeCallback(counting);
  EXPECT_EQ(passes, 2 * 4 + 1);  // each layer's two norms, SwiGLU and RoPE, and the last norm
}

TEST(HeadLoss, SumsItsChunksInFp32BeforeABf16Sink) {
  Engine engine(flat_mesh());
  Unit& unit = engine.add_unit("head", {{"weight", {2, 8}, at::kBFloat16}});
  const ShardedParameter& weight = *engine.parameters().front();
  const at::TensorOptions options = weight.full().options();
  // Each chunk adds a half to every element. In bf16 the sum would stop at 128.
  const auto loss = [&] {
    return ops::head_loss(at::ones({300, 8}, options), {weight.full()},
                          at::zeros({300}, options.dtype(at::kLong)), 1,
                          {.chunk_rows = 1, .starts_backward = true})
        .loss;
  };
  for (const int expected : {150, 300}) {
    engine.run(unit, loss).backward();
    EXPECT_TRUE(close(weight.gradient().abs(), at::full_like(weight.shard(), expected), 0));
  }
}

TEST(Linear, DropoutKeepsItsShareIndependentlyAndScalesItUp) {
  Builder builder({.rank = 200, .alpha = 200, .dropout = 0.2});
  const Linear linear(builder, "p", 200, {{"l", 200}}, /*bias=*/false);
  const at::Tensor identity = at::eye(200);
  Runtime runtime{.weights = {identity * 0, identity, identity}};
  at::manual_seed(0);
  const Inputs inputs{&runtime, {.dropout_keys = at::empty({500}, at::kLong).random_()}};
  const at::Tensor y = linear.forward_of_kept(at::ones({500, 200}), inputs);
  const at::Tensor kept = y.ne(0).to(at::kFloat);
  EXPECT_TRUE(close(y, kept * 1.25));
  EXPECT_NEAR(kept.mean().item<double>(), 0.8, 0.005);
  for (const int dim : {0, 1})
    EXPECT_NEAR((kept * kept.roll(1, dim)).mean().item<double>(), 0.64, 0.008);
}

TEST(Export, ALargeModelBecomesSeveralFilesWithAnIndex) {
  const Model model;
  const TempDir own;
  const Path folder = flat_mesh().host_group().broadcast_object(own.path());
  Export content{.max_file_bytes = 3000};
  for (const ShardedParameter* parameter : model.engine.parameters()) {
    content.weights.push_back({parameter->name(), at::kFloat, parameter->shape().vec(),
                               [&, parameter] { return model.engine.gather_weight(*parameter); }});
  }
  write_export(content, folder, flat_mesh().host_group());
  flat_mesh().host_group().barrier();
  const StoredWeights stored = StoredWeights::of_model(folder, model.weights.description());
  EXPECT_GT(stored.paths().size(), 3);
  for (const ShardedParameter* parameter : model.engine.parameters()) {
    const at::Tensor rows = at::empty_like(parameter->shard());
    stored.read_rows(parameter->name(), parameter->rows(), rows);
    EXPECT_TRUE(close(rows, parameter->shard(), 0));
  }
  flat_mesh().host_group().barrier();
}

}  // namespace
}  // namespace shardwright::testing
