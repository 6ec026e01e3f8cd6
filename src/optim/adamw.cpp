#include "shardwright/optim/adamw.h"

#include <ATen/ATen.h>

#include <map>

#include "base/check.h"
#include "shard/buffer_pool.h"
#include "shardwright/optim/gradient_norm.h"

namespace shardwright {
namespace {

std::vector<ShardedParameter*> trainable_parameters(const Engine& engine) {
  std::vector<ShardedParameter*> parameters = engine.parameters();
  std::erase_if(parameters, [](const ShardedParameter* p) { return !p->requires_grad(); });
  return parameters;
}

std::vector<at::Tensor> zeros_like_shards(const std::vector<const ShardedParameter*>& parameters) {
  const auto lay_out = [&](Carver& carver) {
    std::vector<at::Tensor> parts;
    parts.reserve(parameters.size());
    for (const ShardedParameter* parameter : parameters) {
      parts.push_back(carver.take(1, parameter->shard().numel(), parameter->shard().scalar_type()));
    }
    return parts;
  };
  Carver measure;
  lay_out(measure);
  Carver flat(at::zeros({measure.bytes()}, parameters.front()->shard().options().dtype(at::kByte)));
  return lay_out(flat);
}

}  // namespace

AdamW::AdamW(Engine& engine, const AdamWSettings& settings, const AdamWOptions& options)
    : AdamW(engine, {ParameterGroup{trainable_parameters(engine), settings}}, options) {}

AdamW::AdamW(Engine& engine, std::vector<ParameterGroup> groups, const AdamWOptions& options)
    : engine_(engine), options_(options), groups_(std::move(groups)) {
  for (const ParameterGroup& group : groups_) {
    for (const ShardedParameter* parameter : group.parameters) {
      if (states_.try_emplace(parameter).second) continue;
      fail<InputError>("{} is in the optimizer twice: put it in one group", parameter->name());
    }
  }
  for (Unit* unit : engine.units()) {
    std::map<at::ScalarType, std::vector<const ShardedParameter*>> by_dtype;
    for (const ShardedParameter& parameter : unit->parameters()) {
      if (states_.contains(&parameter))
        by_dtype[parameter.shard().scalar_type()].push_back(&parameter);
    }
    for (const auto& entry : by_dtype) allocate_states(entry.second);
  }
  for (const auto& [parameter, state] : states_) {
    if (!state.step.defined()) fail<InputError>("{} belongs to another engine", parameter->name());
  }
}

void AdamW::allocate_states(const std::vector<const ShardedParameter*>& neighbours) {
  const std::vector<at::Tensor> first = zeros_like_shards(neighbours);
  const std::vector<at::Tensor> second = zeros_like_shards(neighbours);
  const at::Tensor steps =
      at::zeros({std::ssize(neighbours)}, first.front().options().dtype(at::kLong));
  for (int64_t i = 0; i < std::ssize(neighbours); ++i) {
    const at::Tensor& shard = neighbours[i]->shard();
    states_[neighbours[i]] = {first[i].view_as(shard), second[i].view_as(shard), steps[i]};
  }
}

const AdamW::State* AdamW::state(const ShardedParameter& parameter) const {
  const auto found = states_.find(&parameter);
  return found == states_.end() ? nullptr : &found->second;
}

at::Tensor AdamW::step(double max_norm) {
  engine_.reshard();
  at::Tensor norm = gradient_norm(engine_);
  std::vector<AdamWSlice> on_device;
  std::vector<AdamWSlice> offloaded;
  for (const ParameterGroup& group : groups_) {
    for (const ShardedParameter* parameter : group.parameters) {
      const at::Tensor gradient = parameter->gradient();
      if (!gradient.defined()) continue;
      const State& state = states_.at(parameter);
      (gradient.device() == norm.device() ? on_device : offloaded)
          .push_back({parameter->shard(), gradient, state.exp_avg, state.exp_avg_sq, state.step,
                      group.settings});
    }
  }
  if (!on_device.empty()) adamw_update(on_device, norm, max_norm);
  if (!offloaded.empty()) adamw_update(offloaded, norm.cpu(), max_norm);
  return norm;
}

}  // namespace shardwright
