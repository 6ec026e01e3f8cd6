#pragma once

#include <map>

#include "shardwright/shard/engine.h"
#include "support/expect.h"
#include "support/ranks.h"

namespace shardwright::testing {

/// What a test's model code sees, whether it runs sharded or not.
struct Model {
  std::function<at::Tensor(const std::string& name)> weight;
  std::function<at::Tensor(const std::string& unit, const std::function<at::Tensor()>& body)> call;
  int rank;
};

using Loss = std::function<at::Tensor(const Model&)>;

/// The same values on every rank for the same seed.
inline at::Tensor random(at::IntArrayRef shape, uint64_t seed) {
  at::manual_seed(seed);
  return at::randn(shape).to(world().device);
}

/// A sharded model beside an unsharded copy, which runs every rank's loss in turn.
class Twin {
 public:
  explicit Twin(const DeviceMesh& mesh = flat_mesh()) : engine(mesh) {
    engine.poison_released_buffers();
    engine.set_tracer([this](const Label& label) { trace.push_back(label); });
  }

  Unit& add(const std::string& name, const std::vector<ParameterSpec>& specs,
            const ShardOptions& options = {}) {
    Unit& unit = *(units_[name] = &engine.add_unit(name, specs, options));
    for (ShardedParameter& parameter : unit.parameters()) {
      sharded[parameter.name()] = &parameter;
      set(parameter.name(), random(parameter.shape(), sharded.size()) * 0.5);
    }
    return unit;
  }

  void set(const std::string& name, const at::Tensor& value) {
    const ShardedParameter& parameter = *sharded.at(name);
    parameter.shard().copy_(own_rows(name, value));
    whole[name] = value.to(world().device).clone().set_requires_grad(parameter.requires_grad());
  }

  Model sharded_model() {
    return {[this](const std::string& name) { return sharded.at(name)->full(); },
            [this](const std::string& unit, const auto& body) {
              return engine.run(*units_.at(unit), body);
            },
            world().rank};
  }

  /// Runs backward on both; the copy gets the mean over ranks.
  void backward(const Loss& loss) {
    loss(sharded_model()).backward();
    for (int rank = 0; rank < world().size; ++rank) {
      const Model copy{[this](const std::string& name) { return whole.at(name); },
                       [](const std::string& /*unit*/, const auto& body) { return body(); }, rank};
      (loss(copy) / world().size).backward();
    }
  }

  void expect_same_gradients(double tolerance = 1e-5) {
    for (const auto& [name, copy] : whole) {
      const at::Tensor gradient = sharded.at(name)->gradient();
      ASSERT_EQ(gradient.defined(), copy.grad().defined()) << name;
      if (gradient.defined()) {
        EXPECT_TRUE(close(gradient, own_rows(name, copy.grad()), tolerance)) << name;
      }
    }
  }

  /// Plain SGD on both, then the gradients are cleared.
  void step(double lr) {
    const at::NoGradGuard no_grad;
    for (auto& [name, copy] : whole) {
      const ShardedParameter& parameter = *sharded.at(name);
      if (parameter.gradient().defined()) parameter.shard().add_(parameter.gradient(), -lr);
      if (copy.grad().defined()) copy.add_(std::exchange(copy.mutable_grad(), {}), -lr);
    }
    engine.zero_grad();
  }

  /// Two steps, so that the second runs with the forecast and the buffers of the first.
  void expect_same_training(const Loss& loss) {
    for (int round = 0; round < 2; ++round) {
      backward(loss);
      expect_same_gradients();
      step(0.01);
    }
  }

  at::Tensor own_rows(const std::string& name, const at::Tensor& value) const {
    const RowRange rows = sharded.at(name)->rows();
    return at::atleast_1d(value).slice(0, rows.begin, rows.end);
  }

  Engine engine;
  std::map<std::string, ShardedParameter*> sharded;
  std::map<std::string, at::Tensor> whole;
  std::vector<Label> trace;

 private:
  std::map<std::string, Unit*> units_;
};

inline at::Tensor input_of(const Model& model) {
  return random({3, 5}, 100 + model.rank);
}

/// Runs the unit `name`, whose one 5 x 5 weight has the same name.
inline at::Tensor layer(const Model& model, const std::string& name, const at::Tensor& x) {
  return model.call(name, [&] { return x.matmul(model.weight(name)).tanh(); });
}

/// An empty root, and one layer for each name.
inline void add_layers(Twin& twin, const std::vector<std::string>& names,
                       const ShardOptions& options = {}) {
  twin.add("root", {});
  for (const std::string& name : names) twin.add(name, {{name, {5, 5}}}, options);
}

/// The loss of those layers, run in this order.
inline Loss chain_of(std::vector<std::string> names) {
  return [names = std::move(names)](const Model& model) {
    return model.call("root", [&] {
      at::Tensor x = input_of(model);
      for (const std::string& name : names) x = layer(model, name, x);
      return x.square().sum();
    });
  };
}

}  // namespace shardwright::testing
