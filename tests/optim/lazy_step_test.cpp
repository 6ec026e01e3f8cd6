// However an update is scheduled and wherever its state lives, it gives the same bits.

#include "shard/twin.h"
#include "shardwright/optim/adamw.h"

namespace shardwright::testing {
namespace {

struct Way {
  bool lazy = false;
  bool keep_cast = false;
  bool offload_moments = false;
  bool offload_shards = false;
};

/// Large enough to fill whole pages of pinned memory, which the stand-in guards.
constexpr int64_t kWidth = 96;

at::Tensor loss_of(const Model& model, double factor) {
  return model.call("root", [&] {
    at::Tensor x = random({3, kWidth}, 100 + model.rank).to(at::kBFloat16);
    for (const std::string name : {"a", "b", "c"}) {
      x = model.call(name, [&] {
        return at::addmm(model.weight(name + ".bias"), x, model.weight(name)).tanh();
      });
    }
    return x.to(at::kFloat).square().sum() * factor;
  });
}

/// The weights and moments after five steps of two passes, of which the second step is not finite.
std::vector<at::Tensor> state_after_training(const DeviceMesh& mesh, const Way& way) {
  Twin twin(mesh);
  twin.add("root", {});
  for (const std::string name : {"a", "b", "c"}) {
    twin.add(name, {{name, {kWidth, kWidth}}, {name + ".bias", {kWidth}}},
             {.compute_dtype = at::kBFloat16,
              .offload = way.offload_shards,
              .keep_cast = way.keep_cast});
  }
  AdamW optimizer(twin.engine, AdamWSettings{.lr = 0.01}, {.offload = way.offload_moments});
  for (const double factor : {1.0, std::nan(""), 1.0, 1.0, 1.0}) {
    for (const bool last : {false, true}) {
      twin.engine.set_backward_settings({.sync_replicas = last, .wait_for_offload = last});
      loss_of(twin.sharded_model(), factor).backward();
    }
    way.lazy ? optimizer.step_lazily(1) : optimizer.step(1);
    twin.engine.zero_grad();
    if (!way.lazy || way.offload_shards) continue;
    for (Unit* unit : twin.engine.units()) unit->release_gradients();
  }
  optimizer.finish_step();
  std::vector<at::Tensor> state;
  for (const ShardedParameter* parameter : twin.engine.parameters()) {
    const AdamW::State& own = *optimizer.state(*parameter);
    for (const at::Tensor& tensor : {own.exp_avg, own.exp_avg_sq, own.step, parameter->shard()}) {
      state.push_back(tensor.clone());
    }
  }
  return state;
}

TEST(AdamW, ALazyStepAKeptCastAndOffloadChangeNoBit) {
  const DeviceMesh replicated(world(), {{kReplicaDim, world().size}, {kShardDim}});
  for (const DeviceMesh& mesh : {flat_mesh(), replicated}) {
    const std::vector<at::Tensor> expected = state_after_training(mesh, {});
    EXPECT_EQ(expected[2].item<int64_t>(), 4);
    for (int bits = 1; bits < 12; ++bits) {
      const Way way{(bits & 1) != 0, (bits & 2) != 0, bits / 4 == 1, bits / 4 == 2};
      const std::vector<at::Tensor> actual = state_after_training(mesh, way);
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(close(actual[i], expected[i], 0)) << "way " << bits << ", tensor " << i;
      }
    }
  }
}

TEST(AdamW, ALazyStepChangesAUnitOnlyAtItsNextGather) {
  Twin twin;
  add_layers(twin, {"a", "b"});
  AdamW optimizer(twin.engine, AdamWSettings{});
  twin.backward(chain_of({"a", "b"}));
  optimizer.step_lazily();
  const auto updates_of = [&](const std::string& name) {
    return optimizer.state(*twin.sharded.at(name))->step.item<int64_t>();
  };
  layer(twin.sharded_model(), "b", input_of(twin.sharded_model()));
  EXPECT_EQ(std::pair(updates_of("a"), updates_of("b")), (std::pair<int64_t, int64_t>(0, 1)));
  optimizer.finish_step();
  EXPECT_EQ(std::pair(updates_of("a"), updates_of("b")), (std::pair<int64_t, int64_t>(1, 1)));
}

TEST(Unit, AKeptCastFollowsAShardThatIsSaidToHaveChanged) {
  Twin twin;
  Unit& unit = twin.add("a", {{"a", {8, 4}}}, {.compute_dtype = at::kBFloat16, .keep_cast = true});
  const at::NoGradGuard no_grad;
  const auto gathered = [&] {
    return twin.engine.run(unit, [&] { return twin.sharded.at("a")->full().clone(); });
  };
  EXPECT_TRUE(close(gathered(), twin.whole.at("a").to(at::kBFloat16), 0));
  twin.set("a", at::ones({8, 4}));
  unit.forget_casts();
  EXPECT_TRUE(close(gathered(), at::ones({8, 4}), 0));
}

}  // namespace
}  // namespace shardwright::testing
