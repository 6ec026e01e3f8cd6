#include "shardwright/shard/wrap_policy.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/check.h"

namespace shardwright {
namespace {

/// "torch::nn::LinearImpl" is "Linear".
std::string plain_name(std::string type) {
  if (const size_t colon = type.rfind("::", type.find('<')); colon != std::string::npos) {
    type.erase(0, colon + 2);
  }
  if (type.ends_with("Impl")) type.resize(type.size() - 4);
  return type;
}

bool holds(const std::string& unit, const std::string& path) {
  return unit.empty() || path.starts_with(unit + ".");
}

std::vector<std::string> repeated_blocks(const std::vector<ModuleInfo>& modules) {
  const auto kind = [](const ModuleInfo& module) {
    return std::pair(module.path.substr(0, module.path.rfind('.') + 1), module.type);
  };
  std::map<std::pair<std::string, std::string>, int> siblings;
  for (const ModuleInfo& module : modules) siblings[kind(module)] += module.in_list ? 1 : 0;

  std::vector<std::string> blocks;
  for (const ModuleInfo& module : modules) {
    const auto encloses = [&](const std::string& block) { return holds(block, module.path); };
    if (module.in_list && siblings[kind(module)] > 1 &&
        std::none_of(blocks.begin(), blocks.end(), encloses)) {
      blocks.push_back(module.path);
    }
  }
  return blocks;
}

std::vector<std::string> modules_of_classes(const std::vector<ModuleInfo>& modules,
                                            const std::vector<std::string>& classes) {
  std::set<std::string> present;
  for (const ModuleInfo& module : modules) present.insert(plain_name(module.type));
  std::set<std::string> wanted;
  for (const std::string& name : classes) {
    if (!present.contains(*wanted.insert(plain_name(name)).first)) {
      fail<InputError>("sub_modules_to_wrap: no module is a {}. Choose from {}.", name,
                       fmt::join(present, ", "));
    }
  }
  std::vector<std::string> paths;
  for (const ModuleInfo& module : modules) {
    if (!module.path.empty() && wanted.contains(plain_name(module.type)))
      paths.push_back(module.path);
  }
  return paths;
}

}  // namespace

std::vector<std::string> WrapPolicy::choose(const std::vector<ModuleInfo>& modules) const {
  std::vector<std::string> units = sub_modules_to_wrap.empty()
                                       ? repeated_blocks(modules)
                                       : modules_of_classes(modules, sub_modules_to_wrap);
  units.emplace_back();
  return units;
}

const std::string& owning_unit(const std::vector<std::string>& units,
                               const std::vector<std::string>& parameter_names) {
  const std::string* innermost = &units.back();
  for (const std::string& unit : units) {
    const auto inside = [&](const std::string& name) { return holds(unit, name); };
    if (unit.size() > innermost->size() &&
        std::all_of(parameter_names.begin(), parameter_names.end(), inside)) {
      innermost = &unit;
    }
  }
  return *innermost;
}

}  // namespace shardwright
