#pragma once

#include <nlohmann/json.hpp>

#include "shardwright/comm/world.h"

namespace shardwright {

/// The GPUs that torch sees, and the back end that this build has for them.
nlohmann::json describe_machine();

/// On each group of the job's mesh, runs each collective that training uses and checks its result;
/// throws if one is wrong. Returns each collective's time and bandwidth, and the report on SHARP.
nlohmann::json examine(const World& world, const nlohmann::json& job);

}  // namespace shardwright
