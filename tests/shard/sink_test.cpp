// Gradients that an operator writes in place, against those that autograd delivers.

#include <torch/csrc/autograd/custom_function.h>

#include "shard/twin.h"
#include "shardwright/shard/gradient_sink.h"

namespace shardwright::testing {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

int claims = 0;

/// The sum of all elements of the weights, times `factor`.
struct ScaledSum : torch::autograd::Function<ScaledSum> {
  static at::Tensor forward(AutogradContext* context, at::TensorList weights, double factor) {
    context->save_for_backward(weights.vec());
    context->saved_data["factor"] = factor;
    return at::cat(weights).to(at::kFloat).sum() * factor;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list weights = context->get_saved_variables();
    const at::Tensor value = gradients[0] * context->saved_data["factor"].toDouble();
    variable_list result(weights.size() + 1);
    if (const auto sink = claim_gradient(weights)) {
      ++claims;
      sink->overwrite ? sink->total.copy_(value) : sink->total.add_(value);
      return result;
    }
    for (size_t i = 0; i < weights.size(); ++i) result[i] = at::ones_like(weights[i]).mul_(value);
    return result;
  }
};

at::Tensor scaled_sum(const Model& model, const std::vector<std::string>& names, double factor) {
  variable_list weights;
  weights.reserve(names.size());
  for (const std::string& name : names) weights.push_back(model.weight(name));
  return ScaledSum::apply(at::TensorList(weights), factor);
}

// The factors are small integers, which bf16 holds exactly.
at::Tensor mixed_uses(const Model& model) {
  return model.call("unit", [&] {
    const double factor = model.rank + 1;
    at::Tensor loss = scaled_sum(model, {"a", "b"}, factor) + scaled_sum(model, {"b"}, 2);
    loss = loss + scaled_sum(model, {"b", "a"}, 4) + model.weight("a").to(at::kFloat).sum();
    return model.rank == 0 ? loss + scaled_sum(model, {"c"}, 8) : loss;
  });
}

void expect_sums(const DeviceMesh& mesh, const ShardOptions& options,
                 const BackwardSettings& early) {
  Twin twin(mesh);
  twin.add("unit", {{"a", {8, 4}}, {"b", {16, 4}}, {"c", {5, 3}}, {"unused", {3}}}, options);
  for (int step = 0; step < 2; ++step) {
    for (int pass = 0; pass < 3; ++pass) {
      twin.engine.set_backward_settings(pass < 2 ? early : BackwardSettings());
      twin.backward(mixed_uses);
    }
    // The copy has the mean over ranks, and these options ask for the sum.
    for (auto& [name, copy] : twin.whole) {
      if (copy.grad().defined()) copy.mutable_grad().mul_(world().size);
    }
    twin.expect_same_gradients();
    twin.step(0.01);
  }
}

TEST(GradientSink, GivesTheSameSumsWithEverySetting) {
  const DeviceMesh replicated(world(), {{kReplicaDim, world().size}, {kShardDim}});
  for (const DeviceMesh& mesh : {flat_mesh(), replicated}) {
    for (const Reduction reduction : {Reduction::sum, Reduction::exchange}) {
      for (const BackwardSettings early :
           {BackwardSettings(), {.sync_replicas = false}, {.reduce_gradients = false}}) {
        claims = 0;
        expect_sums(mesh,
                    {.compute_dtype = at::kBFloat16, .gradient_scale = 1, .reduction = reduction},
                    early);
        EXPECT_EQ(claims > 0, mesh.size(kShardDim) == 1 || reduction == Reduction::sum ||
                                  !early.reduce_gradients);
      }
    }
  }
}

TEST(GradientSink, ThereIsNoneForOtherTensorsOrWhereTheSumIsScaled) {
  Twin twin(DeviceMesh(world(), {{kReplicaDim, world().size}, {kShardDim}}));
  Unit& unit = twin.add("unit", {{"w", {8, 4}}}, {.gradient_scale = 0.5});
  const at::Tensor weight = unit.parameters().front().full();
  const auto is_claimed = [](const at::Tensor& tensor) {
    const at::NoGradGuard no_grad;
    return claim_gradient({tensor}).has_value();
  };
  EXPECT_FALSE(is_claimed(weight));
  const Call call = twin.engine.enter(unit);
  EXPECT_FALSE(is_claimed(weight));
  unit.set_gradient_scale(1);
  EXPECT_FALSE(is_claimed(weight.t()));
  EXPECT_FALSE(is_claimed(twin.whole.at("w")));
  EXPECT_TRUE(is_claimed(weight));
}

}  // namespace
}  // namespace shardwright::testing
