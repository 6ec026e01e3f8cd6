#pragma once

#include <map>

#include "shardwright/blocks/description.h"
#include "shardwright/ops/attention_backend.h"
#include "shardwright/shard/engine.h"

namespace shardwright {

/// Activation checkpointing: what backward makes again, so that forward need not keep it.
enum class Recompute {
  none,
  selective,  ///< the outputs of the operators that need no GEMM
  full,       ///< all but each layer's input
};

struct ModelOptions {
  ShardOptions sharding;
  WrapPolicy wrap_policy;  ///< by default, each layer is a unit
  LoraConfig lora;
  Recompute recompute = Recompute::none;
  bool fp8 = false;  ///< for the layers' GEMMs
  /// Of the trained weights' masters, and so of their gradients and the optimizer's state.
  at::ScalarType state_dtype = at::kFloat;
  ops::AttentionBackend attention = ops::AttentionBackend::automatic;
  bool tuned = false;   ///< kernels are chosen by timing
  bool frozen = false;  ///< nothing is trained, so there are only weights, in the compute dtype
  /// How many neighbours of the shard group divide each layer's experts. A session's plan chooses
  /// for 0.
  int expert_parallel = 0;
  /// Of the loss that evens out the experts' load. A row's counts as much as all its targets.
  double router_aux_loss = 0;
  /// Under Recompute::full on a GPU, the layers' inputs wait in host memory.
  bool offloads_activations = false;
  /// Dense MLPs run on some of the tokens at a time, and again in backward.
  bool tiled_mlp = false;
};

/// The weights of each unit, by its module's path. The root's is empty.
using UnitWeights = std::map<std::string, std::vector<const WeightInfo*>>;

/// Throws InputError if the policy names a class that the model lacks.
/// With `divides_experts`, each layer's are a unit.
UnitWeights cut_into_units(const ModelDescription& model, const WrapPolicy& policy,
                           bool divides_experts = false);

/// The parameters that hold a weight: itself, or its codes and their scales.
std::vector<ParameterSpec> parameters_of(const WeightInfo& weight, bool trains,
                                         const ModelOptions& options);

/// A described model's weights, as units of an engine. They start as zeros.
class ShardedWeights {
 public:
  /// `experts`, if it has several parts, is how the stacks of experts are held.
  ShardedWeights(Engine& engine, ModelDescription description, const ModelOptions& options,
                 Partition experts = {});

  Engine& engine() const { return engine_; }
  const ModelDescription& description() const { return description_; }
  ShardedParameter& at(const std::string& name) const { return *parameters_.at(name); }
  const std::map<std::string, Unit*>& units() const { return units_; }
  const Group& expert_ranks() const { return experts_.parts; }
  at::ScalarType compute_dtype() const { return compute_dtype_; }

  /// Runs `forward`, as a call of the module's unit if it has one.
  template <typename Forward>
  auto within(const std::string& path, const Forward& forward) const {
    const auto unit = units_.find(path);
    return unit != units_.end() ? engine_.run(*unit->second, forward) : forward();
  }

 private:
  Engine& engine_;
  ModelDescription description_;
  Partition experts_;
  at::ScalarType compute_dtype_;
  std::map<std::string, Unit*> units_;
  std::map<std::string, ShardedParameter*> parameters_;
};

}  // namespace shardwright
