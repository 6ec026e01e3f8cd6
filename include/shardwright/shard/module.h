#pragma once

#include <torch/nn/module.h>

#include "shardwright/shard/engine.h"
#include "shardwright/shard/wrap_policy.h"

namespace shardwright {

/// Shards a torch::nn::Module for as long as this object lives.
///
/// The module's own tensors become the full parameters, so its code is unchanged but for one
/// thing: libtorch has no forward hooks, so the root and each unit must be run through call().
/// A unit that is run without it throws and names the parameter.
class ShardedModule {
 public:
  /// Every rank passes the same weights (seed them alike), keeps its rows and frees the rest.
  /// Buffers move to the mesh's device.
  ShardedModule(const std::shared_ptr<torch::nn::Module>& module, const DeviceMesh& mesh,
                const ShardOptions& options = {}, const WrapPolicy& policy = {});
  ShardedModule(const ShardedModule&) = delete;
  ShardedModule& operator=(const ShardedModule&) = delete;
  ~ShardedModule();

  Engine& engine() { return engine_; }

  /// Starts a call of `module` if it is a unit of any ShardedModule.
  static std::optional<Call> enter(const torch::nn::Module& module);

 private:
  Engine engine_;
  std::vector<std::shared_ptr<torch::nn::Module>> wrapped_;
};

/// `module->forward(args...)`, with the module gathered around it if it is a unit. For any other
/// module, and in a model that is not sharded, it is a plain call.
template <typename ModulePointer, typename... Args>
auto call(ModulePointer&& module, Args&&... args) {
  std::optional<Call> scope = ShardedModule::enter(*module);
  auto result = module->forward(std::forward<Args>(args)...);
  if (scope) {
    std::vector<at::Tensor> outputs;
    collect_tensors(result, outputs);
    scope->finish(outputs);
  }
  return result;
}

}  // namespace shardwright
