#pragma once

#include <string>
#include <vector>

namespace shardwright {

/// A module of a model. The root's path is empty; others are dotted, as in "layers.0.mlp".
struct ModuleInfo {
  std::string path;
  std::string type;
  /// Whether the module is an element of a list that its parent runs one by one.
  bool in_list = false;
};

/// Chooses the modules that become units. The root always does.
struct WrapPolicy {
  /// Class names, with or without namespaces and an "Impl" suffix. If empty, the repeated blocks:
  /// the outermost list elements that have a sibling of their own class.
  std::vector<std::string> sub_modules_to_wrap;

  /// The paths of the units, the root last. `modules` lists parents before their children. Throws
  /// InputError if a class matches nothing.
  std::vector<std::string> choose(const std::vector<ModuleInfo>& modules) const;
};

/// The innermost of `units` that holds every one of a parameter's names. So a tied parameter is
/// gathered wherever it is used.
const std::string& owning_unit(const std::vector<std::string>& units,
                               const std::vector<std::string>& parameter_names);

}  // namespace shardwright
