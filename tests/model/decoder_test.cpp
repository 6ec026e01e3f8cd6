// What cannot be seen from outside the command. tests/python compares it with transformers.

#include "model/export.h"
#include "support/expect.h"
#include "support/ranks.h"
#include "support/temp_dir.h"
#include "train/batch.h"

namespace shardwright::testing {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;

const std::string kConfig = R"({"model_type": "llama", "vocab_size": 21, "hidden_size": 16,
    "intermediate_size": 9, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "initializer_range": 0.5})";

/// A decoder with random weights, whose ranks share each sequence.
struct Model {
  explicit Model(const DecoderOptions& options = {})
      : decoder(DecoderConfig::parse(kConfig), options, engine) {
    initialize_weights(decoder, WeightSet::base, 1);
  }

  Batch batch_of(const std::vector<Ids>& documents) const {
    Sample sample{};
    for (const Ids& ids : documents) sample.rows.push_back({ids, ids});
    return BatchMaker(flat_mesh().group(), decoder.config(), world().device, {}).make({&sample, 1});
  }

  Engine engine{flat_mesh()};
  Decoder decoder;
};

/// Every rank's rows, at their places in the batch. Rows of `values` belong to the tokens `at`.
at::Tensor assemble(const Batch& batch, const at::Tensor& values, const at::Tensor& at,
                    int64_t tokens) {
  const at::Tensor places =
      at::tensor(batch.split.own_tokens()).to(world().device).index_select(0, at);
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

TEST(Decoder, PackedDocumentsDoNotSeeEachOther) {
  Model model;
  const at::NoGradGuard no_grad;
  const auto states = [&](int32_t first_token) {
    const Batch batch = model.batch_of({{first_token, 2, 3}, {4, 5, 6, 7, 8}});
    return assemble(batch, model.decoder.hidden_states(batch), every_token(batch), 8);
  };
  const at::Tensor before = states(1);
  const at::Tensor after = states(9);
  EXPECT_TRUE(close(after.slice(0, 3), before.slice(0, 3), 0));
  EXPECT_FALSE(close(after[2], before[2], 1e-3));
}

TEST(Decoder, RotaryTablesStayFp32UnderBf16) {
  const Model model({.sharding = {.compute_dtype = at::kBFloat16}});
  const at::Tensor positions = at::arange(4090, 4098, at::device(world().device));
  const ops::RotaryTable table = model.decoder.config().rotary.table(positions);
  EXPECT_EQ(table.cos.scalar_type(), at::kFloat);
  EXPECT_TRUE(close(table.cos.select(1, 0), positions.to(at::kDouble).cos()));
}

TEST(Decoder, AFrozenBaseStaysInTheComputeDtypeAndGetsNoGradient) {
  Model model({.sharding = {.compute_dtype = at::kBFloat16},
               .lora = {.rank = 2, .alpha = 4},
               .recompute = Recompute::full});
  model.decoder.loss(model.batch_of({{1, 2, 3, 4}}), 1).loss.backward();
  for (const WeightInfo& weight : model.decoder.layout().weights) {
    const ShardedParameter& parameter = model.decoder.parameter(weight);
    EXPECT_EQ(parameter.shard().scalar_type(), weight.is_adapter() ? at::kFloat : at::kBFloat16);
    EXPECT_EQ(parameter.gradient().defined(), weight.is_adapter()) << weight.name;
  }
}

TEST(Projection, DropoutKeepsItsShareIndependentlyAndScalesItUp) {
  const at::Tensor identity = at::eye(200);
  const WeightsByName weights{{"p.l.weight", identity * 0},
                              {"p.l.lora_A.weight", identity},
                              {"p.l.lora_B.weight", identity}};
  const Projection projection(weights, "p", {"l"}, {.rank = 200, .alpha = 200, .dropout = 0.2});
  at::manual_seed(0);
  const at::Tensor y = projection(at::ones({500, 200}), at::empty({500}, at::kLong).random_());
  const at::Tensor kept = y.ne(0).to(at::kFloat);
  EXPECT_TRUE(close(y, kept * 1.25));
  EXPECT_NEAR(kept.mean().item<double>(), 0.8, 0.005);
  for (const int dim : {0, 1})
    EXPECT_NEAR((kept * kept.roll(1, dim)).mean().item<double>(), 0.64, 0.008);
}

TEST(Export, AnAdapterHasEveryRanksRows) {
  Model model({.lora = {.rank = 2, .alpha = 4}});
  for (const ShardedParameter* parameter : model.engine.parameters())
    parameter->shard().fill_(world().rank + 1);
  const TempDir folder;
  export_weights(model.decoder, folder.path(), {.set = WeightSet::adapter});
  if (world().rank != 0) return;
  const SafetensorsFile file(folder / "adapter_model.safetensors");
  EXPECT_EQ(file.tensors().size(), 2 * 7 * 2);
  const at::Tensor expected = at::ones({9, 2});
  expected.slice(0, 5).fill_(world().size);
  EXPECT_TRUE(
      close(file.read("base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"), expected, 0));
}

TEST(Export, ALargeModelBecomesSeveralFilesWithAnIndex) {
  const Model model;
  const TempDir own;
  const Path folder = flat_mesh().host_group().broadcast_object(own.path());
  export_weights(model.decoder, folder, {.max_file_bytes = 3000});
  flat_mesh().host_group().barrier();
  const StoredWeights stored = StoredWeights::of_model(folder, model.decoder.config());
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
