// The plan is checked against the engine itself: an allocator counts its tensors, and a fake group
// counts what it sends.

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <fstream>

#include "comm/fake.h"
#include "models/decoder.h"
#include "models/weights.h"
#include "plan/choice.h"
#include "plan/traffic.h"
#include "session/batch.h"
#include "session/update_trial.h"
#include "shardwright/session/session.h"
#include "support/expect.h"
#include "support/temp_dir.h"

namespace shardwright::plan {
namespace {

using ::testing::HasSubstr;

constexpr int64_t kGibibyte = int64_t{1} << 30;

class CountingAllocator final : public c10::Allocator {
 public:
  // On processors where oneDNN takes bf16 products, it would add scratch memory of its own.
  CountingAllocator() {
    at::globalContext().setUserEnabledMkldnn(false);
    c10::SetCPUAllocator(this, 1);
  }
  ~CountingAllocator() override {
    c10::SetCPUAllocator(c10::GetDefaultCPUAllocator(), 1);
    at::globalContext().setUserEnabledMkldnn(true);
  }

  c10::DataPtr allocate(size_t bytes) override {
    auto* held = new Held{c10::GetDefaultCPUAllocator()->allocate(bytes), bytes};
    peak = std::max(peak, live += static_cast<int64_t>(bytes));
    return {held->memory.get(), held, &release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static inline std::atomic<int64_t> live = 0;
  int64_t peak = 0;

 private:
  struct Held {
    c10::DataPtr memory;
    size_t bytes;
  };

  static void release(void* context) {
    const std::unique_ptr<Held> held(static_cast<Held*>(context));
    live -= static_cast<int64_t>(held->bytes);
  }
};

std::shared_ptr<Decoder> model_of(const nlohmann::json& changes) {
  nlohmann::json config{{"model_type", "llama"},      {"hidden_size", 64},
                        {"intermediate_size", 192},   {"num_hidden_layers", 4},
                        {"num_attention_heads", 4},   {"num_key_value_heads", 2},
                        {"vocab_size", 512},          {"max_position_embeddings", 4096},
                        {"tie_word_embeddings", true}};
  config.update(changes);
  return std::make_shared<Decoder>(DecoderSource{config.dump()});
}

Batch batch_of(const Workload& work, const Choice& choice, const DeviceMesh& mesh) {
  std::vector<int32_t> ids(work.seq_len);
  for (size_t index = 0; index < ids.size(); ++index)
    ids[index] = index % work.description.vocab_size;
  const Sample sample{0, std::vector<Row>(choice.micro_batch, {ids})};
  return BatchMaker(mesh.group({kContextDim}), work.description, at::kCPU, 0)
      .make({rows_of({&sample, 1})});
}

struct Counted {
  int64_t peak = 0;
  int64_t sent = 0;  ///< in the second step
};

Counted run_two_steps(const Workload& work, const Choice& choice) {
  const World world = fake_world(static_cast<int>(work.ranks), at::kCPU, work.on_gloo);
  const DeviceMesh mesh(world, {{kReplicaDim, static_cast<int>(work.replicas)},
                                {kShardDim},
                                {kContextDim, static_cast<int>(work.context)}});
  const ModelOptions options = work.options_for(choice);

  CountingAllocator allocator;
  const int64_t before = CountingAllocator::live;
  Engine engine(mesh);
  const auto [run, across] = mesh.split_shard_group(static_cast<int>(work.expert_ranks()));
  const ShardedWeights weights(engine, work.description, options, {run, across});
  Decoder decoder = dynamic_cast<const Decoder&>(*work.model);
  decoder.bind(weights, options);
  decoder.fill(0);
  draw_weights(weights, WeightSet::adapter, {});
  AdamW optimizer(engine, AdamWSettings{});
  int64_t sent_before = 0;
  for (int step = 0; step < 2; ++step) {
    sent_before = fake_traffic(world).device_bytes;
    decoder.keep_casts(choice.keeps_fp8_casts);
    for (int64_t left = work.micro_batches(choice) - 1; left >= 0; --left) {
      engine.set_backward_settings({.reduce_gradients = left == 0 || !choice.defer,
                                    .sync_replicas = left == 0,
                                    .reshard_after_backward = left == 0 || choice.reshard});
      const Batch batch = batch_of(work, choice, mesh);
      const auto loss = [&](const at::Tensor& hidden, const ops::Head& head) {
        return ops::head_loss(hidden, head, batch.labels, 1e-3, {.starts_backward = true}).loss;
      };
      decoder.forward(batch, loss).backward();
    }
    EXPECT_TRUE(std::isfinite(optimizer.step(1).item<float>()));
    engine.zero_grad();
  }
  return {allocator.peak - before, fake_traffic(world).device_bytes - sent_before};
}

struct Case {
  std::string name;
  std::function<void(Setup&, Choice&)> change;
};

void use_bf16(Setup& setup) {
  setup.options.sharding.compute_dtype = at::kBFloat16;
}

void shard_like_nccl(Setup& setup, int64_t ranks) {
  setup.ranks = setup.global_batch = ranks;
  setup.on_gloo = false;
}

std::shared_ptr<Decoder> with_experts(const std::string& family = "qwen3_moe") {
  return model_of({{"model_type", family},
                   {"num_experts", 8},
                   {"num_experts_per_tok", 2},
                   {"moe_intermediate_size", 48},
                   {"shared_expert_intermediate_size", 32},
                   {"head_dim", 16},
                   {"linear_num_key_heads", 2},
                   {"linear_num_value_heads", 4},
                   {"linear_key_head_dim", 32},
                   {"linear_value_head_dim", 32}});
}

// A case is one of few tokens, where weights and buffers count, or of many.
const std::vector<Case> kCases{
    {"Plain", [](Setup&, Choice&) {}},
    {"Bf16", [](Setup& s, Choice&) { use_bf16(s); }},
    {"Bf16State", [](Setup& s, Choice&) { use_bf16(s), s.options.state_dtype = at::kBFloat16; }},
    {"Exchange", [](Setup& s, Choice&) { s.ranks = s.global_batch = 4; }},
    {"ExchangeOfBf16State",
     [](Setup& s, Choice&) {
       use_bf16(s), s.options.state_dtype = at::kBFloat16, s.ranks = 2, s.global_batch = 4;
     }},
    {"Sum", [](Setup& s, Choice&) { shard_like_nccl(s, 4); }},
    {"SumOfBf16", [](Setup& s, Choice&) { use_bf16(s), shard_like_nccl(s, 8); }},
    {"UnevenRows", [](Setup& s, Choice&) { use_bf16(s), shard_like_nccl(s, 7); }},
    {"MoreRanksThanRows", [](Setup& s, Choice&) { shard_like_nccl(s, 128); }},
    {"Replicas",
     [](Setup& s, Choice&) { shard_like_nccl(s, 8), s.replicas = 2, s.global_batch = 24; }},
    {"KeptGathered",
     [](Setup& s, Choice& c) { shard_like_nccl(s, 4), s.global_batch = 12, c.reshard = false; }},
    {"KeptCast", [](Setup& s, Choice& c) { use_bf16(s), s.global_batch = 2, c.reshard = false; }},
    {"Deferred",
     [](Setup& s, Choice& c) {
       use_bf16(s), shard_like_nccl(s, 4), s.global_batch = 12, c.defer = true;
     }},
    {"DeferredExchange",
     [](Setup& s, Choice& c) { use_bf16(s), s.ranks = 4, s.global_batch = 12, c.defer = true; }},
    {"SumInBf16",
     [](Setup& s, Choice&) {
       use_bf16(s), shard_like_nccl(s, 4), s.options.sharding.reduce_dtype = at::kBFloat16;
     }},
    {"KeptFp8",
     [](Setup& s, Choice& c) {
       s.seq_len = 128, use_bf16(s), s.options.fp8 = c.keeps_fp8_casts = true, s.global_batch = 2;
     }},
    {"FineUnits",
     [](Setup& s, Choice&) {
       s.model = model_of({{"tie_word_embeddings", false}});
       s.options.wrap_policy = {{"Attention", "MLP", "Embedding", "Head"}};
       shard_like_nccl(s, 4);
     }},
    {"FrozenTables",
     [](Setup& s, Choice&) {
       s.model = model_of({{"tie_word_embeddings", false}, {"vocab_size", 8192}});
       s.options.wrap_policy = {{"DecoderLayer", "Embedding", "Head"}};
       shard_like_nccl(s, 4), s.options.lora.rank = 4;
     }},
    {"NestedUnits",
     [](Setup& s, Choice&) {
       shard_like_nccl(s, 4), s.options.wrap_policy = {{"DecoderLayer", "MLP"}};
     }},
    {"RerunUnits",
     [](Setup& s, Choice& c) {
       shard_like_nccl(s, 4), s.options.wrap_policy = {{"Attention", "MLP"}},
                              c.recompute = Recompute::full;
     }},
    {"ShardedLora", [](Setup& s, Choice&) { shard_like_nccl(s, 4), s.options.lora.rank = 4; }},
    {"ManyTokens", [](Setup& s, Choice&) { s.seq_len = 256; }},
    {"Selective", [](Setup& s, Choice& c) { s.seq_len = 256, c.recompute = Recompute::selective; }},
    {"Full",
     [](Setup& s, Choice& c) {
       s.seq_len = 256, c.micro_batch = s.global_batch = 4, c.recompute = Recompute::full;
     }},
    {"Tiled", [](Setup& s, Choice& c) { s.seq_len = 256, c.tiled_mlp = true; }},
    {"RerunTiles",
     [](Setup& s, Choice& c) {
       s.seq_len = 1024, s.model = model_of({{"intermediate_size", 1024}});
       c.recompute = Recompute::full, c.tiled_mlp = true;
     }},
    {"NormedHeads",
     [](Setup& s, Choice&) {
       s.seq_len = 256, s.model = model_of({{"model_type", "qwen3"}, {"head_dim", 32}});
     }},
    {"Window",
     [](Setup& s, Choice&) {
       s.seq_len = 512, s.model = model_of({{"model_type", "mistral"}, {"sliding_window", 64}});
     }},
    {"Fp8", [](Setup& s, Choice&) { s.seq_len = 128, use_bf16(s), s.options.fp8 = true; }},
    {"Lora",
     [](Setup& s, Choice&) {
       s.seq_len = 256, s.options.lora = {.rank = 4, .targets = {"q_proj", "v_proj"}};
     }},
    {"LoraDropout",
     [](Setup& s, Choice&) { s.seq_len = 256, s.options.lora = {.rank = 4, .dropout = 0.1}; }},
    {"Experts", [](Setup& s, Choice&) { s.seq_len = 256, s.model = with_experts(); }},
    {"ShardedExperts", [](Setup& s, Choice&) { shard_like_nccl(s, 4), s.model = with_experts(); }},
    {"RerunExperts",
     [](Setup& s, Choice& c) {
       s.seq_len = 1024, s.model = with_experts(), c.recompute = Recompute::full;
     }},
    {"DeltaRule",
     [](Setup& s, Choice&) { s.seq_len = 512, s.model = with_experts("qwen3_5_moe"); }},
    {"RerunDeltaRule",
     [](Setup& s, Choice& c) {
       s.seq_len = 1024, s.model = with_experts("qwen3_5"), c.recompute = Recompute::full;
     }},
    {"DividedExperts",
     [](Setup& s, Choice&) {
       shard_like_nccl(s, 4), s.model = with_experts(), s.options.expert_parallel = 2;
     }},
    {"HeadsSplit", [](Setup& s, Choice&) { s.seq_len = 512, s.ranks = s.context = 2; }},
    {"TokensSplit",
     [](Setup& s, Choice& c) {
       s.seq_len = 1024, s.ranks = s.context = 4, c.recompute = Recompute::full;
     }},
};

class PlanMatchesTheEngine : public ::testing::TestWithParam<Case> {};

TEST_P(PlanMatchesTheEngine, InMemoryAndTraffic) {
  plan::Setup setup{.model = model_of(nlohmann::json::object()), .seq_len = 4};
  Choice choice;
  GetParam().change(setup, choice);
  const Workload work(setup);
  const Counted counted = run_two_steps(work, choice);
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  EXPECT_NEAR(ratio(memory_of(work, choice).peak(), counted.peak), 1, 0.1);
  EXPECT_NEAR(ratio(traffic_of(work, choice).sent() + 1, counted.sent + 1), 1, 0.005);
}

INSTANTIATE_TEST_SUITE_P(Settings, PlanMatchesTheEngine, ::testing::ValuesIn(kCases),
                         [](const auto& info) { return info.param.name; });

/// Qwen2.5-1.5B on one GPU: 23 GiB of fp32 state, and 2 GiB of activations for each sequence.
Workload on_one_gpu() {
  plan::Setup setup{.model = model_of({{"model_type", "qwen2"},
                                       {"hidden_size", 1536},
                                       {"intermediate_size", 8960},
                                       {"num_hidden_layers", 28},
                                       {"num_attention_heads", 12},
                                       {"vocab_size", 151936}}),
                    .on_cpu = false,
                    .on_gloo = false,
                    .seq_len = 1024,
                    .global_batch = 16};
  use_bf16(setup);
  return Workload(setup);
}

Request with_gibibytes(int64_t gpu, int64_t host = 128) {
  return {.saves = true, .capacity = {gpu * kGibibyte, host * kGibibyte}};
}

TEST(Auto, GivesUpSpeedOnlyAsMemoryShrinksAndOffloadsLast) {
  const Workload work = on_one_gpu();
  EXPECT_EQ(work.parameters, 1'543'714'304);
  EXPECT_EQ(flags_of(decide(work, with_gibibytes(140)).choice, work),
            "--micro-batch 16 --recompute none --offload none --no-reshard-after-forward");
  const Choice leanest{.micro_batch = 1, .recompute = Recompute::full};
  std::set<Offload> seen;
  for (int64_t gibibytes = 80; gibibytes >= 8; gibibytes -= 3) {
    Request request = with_gibibytes(gibibytes);
    const Decision decision = decide(work, request);
    EXPECT_EQ(decision.fit, Fit::ample);
    EXPECT_LT(decision.memory.peak(), request.capacity.gpu * 92 / 100);
    seen.insert(decision.choice.offload);
    request.given.micro_batch = leanest.micro_batch;
    request.given.recompute = leanest.recompute;
    request.given.offload = leanest.offload;
    EXPECT_EQ(decision.choice.offload == Offload::none, decide(work, request).fit == Fit::ample);
  }
  EXPECT_EQ(seen.size(), 3);
}

TEST(Auto, OffloadMovesStateToTheHost) {
  const Workload work = on_one_gpu();
  EXPECT_EQ(memory_of(work, {.offload = Offload::optimizer}).offloaded.total(),
            8 * work.parameters);
  const Memory all = memory_of(work, {.offload = Offload::all});
  EXPECT_EQ(all.offloaded.total(), 18 * work.parameters);  // with the weights in bf16 too
  EXPECT_EQ(all.on_device.total(), 0);
}

TEST(Auto, KeepsGradientsAndFp8CastsBetweenMicroBatchesOnlyWhereTheyFit) {
  plan::Setup setup = on_one_gpu();
  setup.ranks = setup.ranks_on_host = 8;
  setup.global_batch = 8 * 32;
  setup.options.fp8 = true;
  const Workload work(setup);
  Request request = with_gibibytes(80);
  request.given.micro_batch = 4;
  request.given.recompute = Recompute::none;
  const Decision roomy = decide(work, request);
  EXPECT_TRUE(roomy.choice.defer && roomy.choice.keeps_fp8_casts);
  request.capacity.gpu = 18 * kGibibyte;
  const Decision cramped = decide(work, request);
  EXPECT_EQ(cramped.fit, Fit::ample);
  EXPECT_FALSE(cramped.choice.defer);
  EXPECT_EQ(traffic_of(work, cramped.choice).reductions,
            8 * traffic_of(work, roomy.choice).reductions);
}

TEST(Auto, KeepsShardsWithinAHostUnlessTheyNeedMore) {
  plan::Setup setup = on_one_gpu();
  setup.ranks = 64;
  setup.ranks_on_host = 8;
  setup.global_batch = 64 * 4;
  EXPECT_EQ(choose_replicas(setup, with_gibibytes(80)), 8);
  setup.model = model_of({{"hidden_size", 8192},
                          {"intermediate_size", 28672},
                          {"num_hidden_layers", 80},
                          {"num_attention_heads", 64}});
  setup.replicas = choose_replicas(setup, with_gibibytes(80));
  EXPECT_LT(setup.replicas, 8);
  EXPECT_EQ(decide(Workload(setup), with_gibibytes(80)).choice.offload, Offload::none);
  setup.ranks_on_host = 0;
  EXPECT_EQ(choose_replicas(setup, with_gibibytes(80)), 1);
}

TEST(Auto, DividesExpertsWhereTheirWeightsOutweighTheTokens) {
  plan::Setup setup = on_one_gpu();
  setup.model = model_of({{"model_type", "qwen3_moe"},  // Qwen3-30B-A3B
                          {"hidden_size", 2048},
                          {"num_hidden_layers", 48},
                          {"num_attention_heads", 32},
                          {"head_dim", 128},
                          {"vocab_size", 151936}});
  setup.ranks = setup.global_batch = 32;
  setup.ranks_on_host = 8;
  setup.seq_len = 4096;
  EXPECT_EQ(with_chosen_expert_ranks(setup, with_gibibytes(80)).expert_ranks(), 8);
  setup.options.expert_parallel = 2;
  EXPECT_EQ(with_chosen_expert_ranks(setup, with_gibibytes(80)).expert_ranks(), 2);
  setup.options.expert_parallel = 3;
  EXPECT_THAT(testing::error_of([&] { Workload{setup}; }), HasSubstr("one of 1, 2, 4, 8, 16, 32"));
}

TEST(Plan, Fp8RefusesAWidthByItsName) {
  plan::Setup setup{.model = model_of({{"intermediate_size", 9}})};
  use_bf16(setup);
  setup.options.fp8 = true;
  EXPECT_THAT(testing::error_of([&] { check_supported(Workload(setup), {}); }),
              HasSubstr("intermediate_size is 9"));
}

TEST(UpdateTrial, KeepsTheFasterWayAndIgnoresEachTurnsFirstStep) {
  for (const double overlapped : {0.9, 1.1}) {
    UpdateTrial trial;
    for (int step = 0; step < 8; ++step) {
      EXPECT_EQ(trial.overlaps(), step >= 4);
      trial.note(step % 4 == 0 ? 0.1 : step < 4 ? 1 : overlapped);
    }
    EXPECT_EQ(trial.overlaps(), overlapped < 1);
  }
}

TEST(Auto, KeepsWhatTheUserFixedAndNamesWhatWouldFit) {
  const Workload work = on_one_gpu();
  Request request = with_gibibytes(40);
  request.given.micro_batch = 16;
  EXPECT_EQ(decide(work, request).choice.micro_batch, 16);
  request.given.recompute = Recompute::none;
  request.given.offload = Offload::none;
  EXPECT_EQ(decide(work, request).fit, Fit::none);
  EXPECT_THAT(explain_refusal(work, request),
              HasSubstr("fit with:\n  " + flags_of(decide(work, with_gibibytes(40)).choice, work)));

  request = with_gibibytes(12);
  Workload replayed = work;
  replayed.cuda_graphs = true;  // which rules out offloading all
  EXPECT_EQ(decide(replayed, request).fit, Fit::none);
  EXPECT_THAT(explain_refusal(replayed, request), HasSubstr("--state-dtype bf16"));
  EXPECT_THAT(explain_refusal(replayed, request), HasSubstr("2 ranks"));
}

TEST(Auto, WaitsForSavesWhereASnapshotHasNoRoom) {
  plan::Setup setup = on_one_gpu();
  setup.on_cpu = true;
  const Workload work(setup);
  EXPECT_TRUE(decide(work, with_gibibytes(0, 64)).saves_in_background);
  EXPECT_FALSE(decide(work, with_gibibytes(0, 44)).saves_in_background);
  EXPECT_EQ(decide(work, with_gibibytes(0, 640)).choice.micro_batch, 2);  // 2048 tokens
}

TEST(HostMemory, IsTheLeastLimitOfTheMachineAndOfEachEnclosingGroup) {
  const testing::TempDir root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
  };
  write("proc/meminfo", "MemTotal:  1000 kB\nMemFree:  10 kB\nMemAvailable:  500 kB\n");
  EXPECT_EQ(host_memory(root.path()).total, 1000 * 1024);
  EXPECT_EQ(host_memory(root.path()).free, 500 * 1024);

  write("proc/self/cgroup", "4:memory:/job/step\n0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "9000\n");
  EXPECT_EQ(host_memory(root.path()).total, 9000);
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");  // as a container sees version 1
  EXPECT_EQ(host_memory(root.path()).total, 7000);
}

}  // namespace
}  // namespace shardwright::plan
