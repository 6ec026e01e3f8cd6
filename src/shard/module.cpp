#include "shardwright/shard/module.h"

#include <map>
#include <mutex>
#include <unordered_map>

#include "base/check.h"

namespace shardwright {
namespace {

using ModulePointer = std::shared_ptr<torch::nn::Module>;

struct WrappedModule {
  Engine* engine;
  Unit* unit;
};

std::mutex registry_mutex;
std::unordered_map<const torch::nn::Module*, WrappedModule> registry;

/// A tensor with all the names that it has in a model.
struct NamedParameter {
  at::Tensor tensor;
  std::vector<std::string> names;
};

class ModuleTree {
 public:
  explicit ModuleTree(const ModulePointer& root) { add(root, "", false); }

  std::vector<ModuleInfo> modules;
  std::map<std::string, ModulePointer> by_path;
  std::vector<NamedParameter> parameters;

 private:
  void add(const ModulePointer& module, const std::string& path, bool in_list) {
    const std::string prefix = path.empty() ? "" : path + ".";
    modules.push_back({path, module->name(), in_list});
    by_path[path] = module;
    for (const auto& item : module->named_parameters(/*recurse=*/false)) {
      if (!item.value().defined()) continue;
      const auto [known, is_new] =
          index_.emplace(item.value().unsafeGetTensorImpl(), parameters.size());
      if (is_new) parameters.push_back({item.value()});
      parameters[known->second].names.push_back(prefix + item.key());
    }
    // Sequential runs its children itself, where call() cannot reach, so they are no candidates.
    const bool is_list = module->name() == "torch::nn::ModuleListImpl";
    for (const auto& child : module->named_children())
      add(child.value(), prefix + child.key(), is_list);
  }

  std::unordered_map<const c10::TensorImpl*, size_t> index_;
};

Unit& shard_into_unit(Engine& engine, const std::string& path,
                      const std::vector<NamedParameter>& members, ShardOptions options) {
  std::vector<ParameterSpec> specs;
  for (const auto& [tensor, names] : members) {
    // Half-precision weights would lose small updates, so they get fp32 masters.
    const bool widen = tensor.requires_grad() && at::isReducedFloatingType(tensor.scalar_type());
    if (widen && !options.compute_dtype) options.compute_dtype = tensor.scalar_type();
    specs.push_back({names.front(), tensor.sizes().vec(), widen ? at::kFloat : tensor.scalar_type(),
                     tensor.requires_grad()});
  }
  if (path.empty()) options.reshard_after_forward = false;  // backward needs the root at once
  Unit& unit = engine.add_unit(path.empty() ? "root" : path, specs, options);
  for (size_t i = 0; i < members.size(); ++i) unit.parameters()[i].adopt(members[i].tensor);
  return unit;
}

}  // namespace

ShardedModule::ShardedModule(const ModulePointer& module, const DeviceMesh& mesh,
                             const ShardOptions& options, const WrapPolicy& policy)
    : engine_(mesh) {
  const ModuleTree tree(module);
  const std::vector<std::string> paths = policy.choose(tree.modules);
  std::map<std::string, std::vector<NamedParameter>> members;
  for (const NamedParameter& parameter : tree.parameters) {
    members[owning_unit(paths, parameter.names)].push_back(parameter);
  }

  const std::lock_guard lock(registry_mutex);
  for (const auto& [path, part] : tree.by_path) {
    if (registry.contains(part.get())) fail<InputError>("the module '{}' is sharded already", path);
  }
  for (const std::string& path : paths) {
    if (!path.empty() && members[path].empty()) continue;
    wrapped_.push_back(tree.by_path.at(path));
    registry[wrapped_.back().get()] = {&engine_,
                                       &shard_into_unit(engine_, path, members[path], options)};
  }
  for (const at::Tensor& buffer : module->buffers()) {
    if (buffer.defined()) buffer.set_data(buffer.to(mesh.device()));
  }
}

ShardedModule::~ShardedModule() {
  const std::lock_guard lock(registry_mutex);
  for (const ModulePointer& module : wrapped_) registry.erase(module.get());
}

std::optional<Call> ShardedModule::enter(const torch::nn::Module& module) {
  std::unique_lock lock(registry_mutex);
  const auto found = registry.find(&module);
  if (found == registry.end()) return std::nullopt;
  const WrappedModule wrapped = found->second;
  lock.unlock();
  return wrapped.engine->enter(*wrapped.unit);
}

}  // namespace shardwright
