// Gradients and weights of a sharded model against an unsharded copy.

#include <torch/csrc/autograd/autograd.h>

#include "shard/twin.h"
#include "shardwright/optim/adamw.h"
#include "shardwright/optim/gradient_norm.h"

namespace shardwright::testing {
namespace {

using ::testing::HasSubstr;

std::vector<ShardOptions> all_options() {
  std::vector<ShardOptions> all;
  for (const Reduction reduction : {Reduction::sum, Reduction::exchange}) {
    for (const Transport transport : {Transport::point_to_point, Transport::collective}) {
      for (const bool flag : {false, true}) {
        all.push_back({.reshard_after_forward = flag,
                       .offload = !flag,
                       .reduction = reduction,
                       .transport = transport});
      }
    }
  }
  return all;
}

/// The flat mesh, and one with two replicas where the ranks allow.
const std::vector<DeviceMesh>& all_meshes() {
  static const std::vector<DeviceMesh> meshes = [] {
    std::vector<DeviceMesh> made{flat_mesh()};
    if (world().size % 2 == 0)
      made.emplace_back(world(), std::vector<MeshDim>{{kReplicaDim, 2}, {kShardDim}});
    return made;
  }();
  return meshes;
}

/// A loss whose gradient is `gradient` for the weight "w" of the unit "w".
Loss with_gradient(const at::Tensor& gradient) {
  return [gradient](const Model& model) {
    return model.call("w", [&] { return (model.weight("w") * gradient.to(world().device)).sum(); });
  };
}

TEST(Engine, EveryShapeAndOptionGivesTheUnshardedGradients) {
  const std::vector<ParameterSpec> specs{{"scalar", {}},   {"one", {1}},
                                         {"three", {3}},   {"six", {6, 2}},
                                         {"none", {0, 2}}, {"too large to pack", {601, 500}}};
  for (const DeviceMesh& mesh : all_meshes()) {
    for (const ShardOptions& options : all_options()) {
      Twin twin(mesh);
      twin.add("unit", specs, options);
      twin.expect_same_training([&](const Model& model) {
        return model.call("unit", [&] {
          std::vector<at::Tensor> terms;
          for (const auto& spec : specs)
            terms.push_back((model.weight(spec.name) * (model.rank + 1)).exp().sum() * 1e-3);
          return at::stack(terms).sum();
        });
      });
      for (const auto& [name, copy] : twin.whole) {
        EXPECT_TRUE(close(twin.engine.gather_weight(*twin.sharded[name]), copy)) << name;
      }
    }
  }
}

TEST(Engine, SmallParametersOfMixedDtypesShareAMessage) {
  for (const ShardOptions& options : all_options()) {
    Engine engine(flat_mesh());
    Unit& unit = engine.add_unit("unit",
                                 {{"bytes", {3}, at::kByte, false},
                                  {"doubles", {5}, at::kDouble},
                                  {"halves", {7}, at::kHalf},
                                  {"floats", {3, 1}}},
                                 options);
    for (ShardedParameter& parameter : unit.parameters()) {
      const RowRange rows = parameter.rows();
      parameter.shard().view(-1).copy_(at::arange(rows.begin, rows.end));
    }
    engine.unshard(unit);
    for (const ShardedParameter& parameter : unit.parameters()) {
      const at::Tensor full = parameter.full().detach().view(-1);
      EXPECT_TRUE(at::equal(full, at::arange(full.numel(), full.options()))) << parameter.name();
    }
  }
}

TEST(Engine, ATiedWeightSumsBothUsesInOneUnitOrTwo) {
  for (const std::string head : {"embedding", "head"}) {
    Twin twin;
    twin.add("root", {});
    Unit& embedding = twin.add("embedding", {{"tied", {7, 4}}});
    twin.add("head", {}).borrow_from(embedding);
    twin.expect_same_training([&](const Model& model) {
      return model.call("root", [&] {
        const at::Tensor ids = at::tensor({0, 6, model.rank}).to(world().device, at::kLong);
        const at::Tensor x =
            model.call("embedding", [&] { return at::embedding(model.weight("tied"), ids); });
        return model.call(head, [&] { return at::linear(x, model.weight("tied")); })
            .logsumexp(1)
            .sum();
      });
    });
  }
}

TEST(Engine, RanksMayUseDifferentParametersAndAnUnusedOneDoesNotDecay) {
  Twin twin;
  twin.add("unit", {{"a", {5, 5}}, {"b", {5, 5}}, {"c", {5, 5}}});
  twin.backward([](const Model& model) {
    return model.call("unit", [&] {
      return input_of(model).matmul(model.weight(model.rank == 0 ? "a" : "b")).sum();
    });
  });
  twin.expect_same_gradients();
  AdamW optimizer(twin.engine, {.lr = 0.1, .weight_decay = 0.5});
  optimizer.step();
  EXPECT_TRUE(close(twin.engine.gather_weight(*twin.sharded["c"]), twin.whole["c"], 0));
  EXPECT_EQ(optimizer.state(*twin.sharded["c"])->step.item<int>(), 0);
  EXPECT_EQ(optimizer.state(*twin.sharded["a"])->step.item<int>(), 1);
}

TEST(Engine, ThreeBackwardsAddUpUnderEverySetting) {
  for (const DeviceMesh& mesh : all_meshes()) {
    for (int bits = 0; bits < 32; ++bits) {
      Twin twin(mesh);
      const auto bit = [&](int index) { return (bits >> index & 1) != 0; };
      twin.add("w", {{"w", {5}}},
               {.compute_dtype = bit(3) ? at::kBFloat16 : at::kFloat, .offload = bit(4)});
      for (int step = 0; step < 2; ++step) {
        for (const float value : {1.0F, 2.0F, 4.0F}) {
          twin.engine.set_backward_settings(value == 4 ? BackwardSettings{}
                                                       : BackwardSettings{bit(0), bit(1), bit(2)});
          twin.backward(with_gradient(at::full({5}, value)));
        }
        EXPECT_TRUE(close(twin.sharded["w"]->gradient(), twin.own_rows("w", at::full({5}, 7.0))))
            << bits;
        twin.step(0.1);
      }
    }
  }
}

TEST(Engine, AUnitThatTheLastBackwardSkipsIsStillReduced) {
  for (const DeviceMesh& mesh : all_meshes()) {
    for (const bool reduce : {false, true}) {
      Twin twin(mesh);
      add_layers(twin, {"a", "b"});
      twin.engine.set_backward_settings({.reduce_gradients = reduce, .sync_replicas = false});
      twin.backward(chain_of({"a", "b"}));
      twin.engine.set_backward_settings({});
      twin.backward(chain_of({"b"}));
      twin.expect_same_gradients();
    }
  }
}

TEST(Engine, ClippingSeesEachElementOnce) {
  for (const DeviceMesh& mesh : all_meshes()) {
    Twin twin(mesh);
    twin.add("w", {{"w", {2}}});
    twin.backward(with_gradient(at::tensor({3.0F, 4.0F})));
    EXPECT_NEAR(clip_gradients(twin.engine, 1).item<double>(), 5, 1e-6);
    EXPECT_TRUE(close(twin.sharded["w"]->gradient(), twin.own_rows("w", at::tensor({0.6F, 0.8F}))));
  }
}

TEST(Engine, MasterWeightsKeepUpdatesTooSmallForBf16) {
  Twin twin;
  twin.add("w", {{"w", {3}}}, {.compute_dtype = at::kBFloat16});
  twin.set("w", at::ones({3}, at::kBFloat16).to(at::kFloat));
  for (int step = 0; step < 100; ++step) {
    twin.backward(with_gradient(at::ones({3})));
    twin.step(1e-4);
  }
  EXPECT_EQ(twin.sharded["w"]->full().scalar_type(), at::kBFloat16);
  EXPECT_TRUE(close(twin.engine.gather_weight(*twin.sharded["w"]), at::full({3}, 0.99)));
}

TEST(Engine, Bf16GradientsAreAddedInFp32) {
  for (const Reduction reduction : {Reduction::sum, Reduction::exchange}) {
    Twin twin;
    twin.add("w", {{"w", {4}}},
             {.compute_dtype = at::kBFloat16, .gradient_scale = 1, .reduction = reduction});
    with_gradient(at::full({4}, world().rank == 0 ? 1024.0 : 1.0))(twin.sharded_model()).backward();
    const at::Tensor sum = at::full({4}, 1023.0 + world().size);
    EXPECT_TRUE(close(twin.sharded["w"]->gradient(), twin.own_rows("w", sum), 0));
  }
}

TEST(Engine, AnInfinityOnOneShardLeavesAllStateUntouched) {
  Twin twin;
  twin.add("w", {{"w", {4}}});
  AdamW optimizer(twin.engine, {.lr = 0.1, .weight_decay = 0.5});
  twin.backward(with_gradient(at::tensor({INFINITY, 1.0F, 1.0F, 1.0F})));
  EXPECT_FALSE(std::isfinite(optimizer.step(1).item<float>()));
  EXPECT_TRUE(close(twin.engine.gather_weight(*twin.sharded["w"]), twin.whole["w"], 0));
  const AdamW::State& state = *optimizer.state(*twin.sharded["w"]);
  EXPECT_EQ(state.step.item<int>() + state.exp_avg.count_nonzero().item<int>(), 0);
}

TEST(Engine, FrozenParametersPassGradientsOnAndCanThaw) {
  Twin twin;
  add_layers(twin, {"b"});
  for (const std::string name : {"a", "c"}) twin.add(name, {{name, {5, 5}, at::kFloat, false}});
  twin.expect_same_training(chain_of({"a", "b", "c"}));
  twin.sharded["a"]->set_requires_grad(true);
  twin.whole["a"].set_requires_grad(true);
  twin.expect_same_training(chain_of({"a", "b", "c"}));
}

TEST(Engine, UnitsMayBeCalledInAnyOrderAnyNumberOfTimes) {
  Twin twin;
  add_layers(twin, {"a", "b", "c"});
  twin.expect_same_training(chain_of({"a", "b", "c"}));
  twin.expect_same_training(chain_of({"a", "c", "a", "a", "b"}));
  twin.expect_same_training(chain_of({"a"}));
  twin.expect_same_training([](const Model& model) {
    return chain_of({"a", "b"})(model) * chain_of({"b", "c"})(model);
  });
  twin.expect_same_training([](const Model& model) {  // with no root around them
    return layer(model, "a", layer(model, "b", layer(model, "a", input_of(model)))).sum();
  });
}

TEST(Engine, AnOutputMayBeDroppedOnOneRankOrLeaveByASideDoor) {
  Twin twin;
  add_layers(twin, {"a", "b", "c"});
  twin.expect_same_training([](const Model& model) {
    return model.call("root", [&] {
      at::Tensor aside;
      const at::Tensor x = layer(model, "a", input_of(model));
      const at::Tensor y = layer(model, "b", x);
      model.call("c", [&] {
        aside = x.matmul(model.weight("c"));
        return at::Tensor();
      });
      return (model.rank == 0 ? x : y).sum() + aside.square().sum();
    });
  });
}

TEST(Engine, AnOutputMayBeAViewThatIsWrittenToOrAParameter) {
  Twin twin;
  add_layers(twin, {"a", "b", "c"});
  twin.expect_same_training([](const Model& model) {
    const at::Tensor rows = model.call("c", [&] { return model.weight("c").slice(0, 0, 3); });
    const at::Tensor x = layer(model, "a", input_of(model));
    const at::Tensor view = model.call("b", [&] { return x.matmul(model.weight("b")).view({15}); });
    return (view.mul_(2).view({3, 5}) * rows).sum();
  });
}

TEST(Engine, AGradientPenaltyWorks) {
  Twin twin;
  add_layers(twin, {"a", "b"});
  const Loss penalised = [](const Model& model) {
    const at::Tensor x = input_of(model).set_requires_grad(true);
    const at::Tensor y =
        model.call("root", [&] { return layer(model, "b", layer(model, "a", x)).sum(); });
    return y + torch::autograd::grad({y}, {x}, {}, true, /*create_graph=*/true)[0].square().sum();
  };
  twin.expect_same_training(penalised);
  twin.expect_same_training([&](const Model& model) {  // with a forward before its backward
    const at::Tensor first = penalised(model);
    return first + chain_of({"b", "a"})(model);
  });
}

TEST(Engine, AForwardWithNoBackwardLeavesNoStaleWeights) {
  Twin twin;
  add_layers(twin, {"a", "b"}, {.reshard_after_forward = false});
  twin.backward(chain_of({"a", "b"}));
  chain_of({"a", "b"})(twin.sharded_model());
  twin.step(0.5);
  twin.expect_same_training(chain_of({"a", "b"}));
}

TEST(Engine, ReadingAShardedParameterThrowsAndTrainingCanGoOn) {
  Twin twin;
  add_layers(twin, {"a", "b"});
  const Model model = twin.sharded_model();
  const auto misuse = [&] {
    model.call("root", [&] { return layer(model, "a", model.weight("b")); });
  };
  EXPECT_THAT(error_of<c10::Error>(misuse), HasSubstr("b was read while it was sharded"));
  twin.expect_same_training(chain_of({"a", "b"}));
}

TEST(Engine, TrainingCanGoOnAfterABackwardThatThrew) {
  const DeviceMesh replicated(world(), {{kReplicaDim, world().size}, {kShardDim}});
  for (const DeviceMesh& mesh : {flat_mesh(), replicated}) {
    for (const bool releases : {false, true}) {
      Twin twin(mesh);
      add_layers(twin, {"a", "b", "c"});
      const Model model = twin.sharded_model();
      // By then the sum of c's gradient over replicas has started.
      const at::Tensor x = layer(model, "a", input_of(model));
      x.register_hook([](const at::Tensor& /*gradient*/) { throw Error("out of memory"); });
      const at::Tensor loss = layer(model, "c", layer(model, "b", x)).sum();
      const at::Tensor input = input_of(model);
      EXPECT_EQ(error_of<Error>([&] { loss.backward(); }), "out of memory");
      twin.engine.zero_grad();
      if (releases) {
        for (Unit* unit : twin.engine.units()) unit->release_gradients();
      }
      layer(model, "c", input).sum().backward();
      twin.engine.zero_grad();
      twin.expect_same_training(chain_of({"a", "b", "c"}));
    }
  }
}

TEST(Engine, AnOffloadedGradientMayStartInALaterBackward) {
  Twin twin;
  // Whole pages of pinned memory, which the stand-in guards.
  twin.add("unit", {{"a", {4096, 5}}, {"b", {4096, 5}}}, {.offload = true});
  const at::Tensor x = random({5}, 1);
  const auto loss_of = [&](const Model& model, const std::string& name) {
    return model.call("unit", [&] { return model.weight(name).mv(x).sum(); });
  };
  twin.engine.set_backward_settings({.wait_for_offload = false});
  loss_of(twin.sharded_model(), "a").backward();
  twin.engine.set_backward_settings({});
  loss_of(twin.sharded_model(), "b").backward();
  for (const std::string name : {"a", "b"}) {
    const at::Tensor expected = twin.own_rows(name, x.expand({4096, 5}));
    EXPECT_TRUE(close(twin.sharded.at(name)->gradient(), expected, 1e-6)) << name;
  }
}

}  // namespace
}  // namespace shardwright::testing
