#include "shardwright/optim/adamw.h"

#include <ATen/ATen.h>

#include <map>

#include "base/check.h"
#include "base/pinned_memory.h"
#include "base/random.h"
#include "optim/streamed_update.h"
#include "shard/buffer_pool.h"
#include "shardwright/optim/gradient_norm.h"

namespace shardwright {
namespace {

std::vector<ShardedParameter*> trainable_parameters(const Engine& engine) {
  std::vector<ShardedParameter*> parameters = engine.parameters();
  std::erase_if(parameters, [](const ShardedParameter* p) { return !p->requires_grad(); });
  return parameters;
}

std::vector<at::Tensor> zeros_like_shards(const std::vector<const ShardedParameter*>& parameters,
                                          c10::Device device, bool on_host) {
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
  Carver flat(on_host ? pinned_bytes(measure.bytes(), device).zero_()
                      : at::zeros({measure.bytes()}, at::device(device).dtype(at::kByte)));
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
    for (const auto& entry : by_dtype)
      allocate_states(entry.second, options.offload || unit->options().offload);
  }
  for (const auto& [parameter, state] : states_) {
    if (!state.step.defined()) fail<InputError>("{} belongs to another engine", parameter->name());
  }
}

void AdamW::allocate_states(const std::vector<const ShardedParameter*>& neighbours, bool on_host) {
  const c10::Device device = engine_.groups().device;
  const std::vector<at::Tensor> first = zeros_like_shards(neighbours, device, on_host);
  const std::vector<at::Tensor> second = zeros_like_shards(neighbours, device, on_host);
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

AdamWSlice AdamW::slice_of(const ShardedParameter& parameter, const AdamWSettings& settings) const {
  const State& state = states_.at(&parameter);
  AdamWSlice slice{parameter.shard(), parameter.gradient(), state.exp_avg,
                   state.exp_avg_sq,  state.step,           settings};
  if (slice.weight.scalar_type() == at::kBFloat16) {
    slice.rounding = {RandomField(options_.seed, parameter.name()).bits(0),
                      parameter.rows().begin * row_width(parameter.shape())};
  }
  return slice;
}

at::Tensor AdamW::step(double max_norm) {
  engine_.reshard();
  at::Tensor norm = gradient_norm(engine_);
  std::vector<AdamWSlice> on_device;
  std::vector<AdamWSlice> moments_on_host;
  std::vector<AdamWSlice> all_on_host;
  for (const ParameterGroup& group : groups_) {
    for (const ShardedParameter* parameter : group.parameters) {
      if (!parameter->gradient().defined()) continue;
      AdamWSlice slice = slice_of(*parameter, group.settings);
      auto& offloaded = slice.weight.is_cpu() ? all_on_host : moments_on_host;
      (slice.exp_avg.device() == norm.device() ? on_device : offloaded).push_back(std::move(slice));
    }
  }
  adamw_update(on_device, norm, max_norm);
  if (moments_on_host.empty() && all_on_host.empty()) return norm;
  if (!streamed_) streamed_ = std::make_shared<StreamedUpdate>(norm.device());
  streamed_->run(moments_on_host, all_on_host, norm, max_norm);
  return norm;
}

}  // namespace shardwright
