#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "shardwright/comm/world.h"

namespace shardwright {

/// `members` describes the group alone: its ranks, and a store under a prefix of its own.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const World& members);

/// The back end that this build has for a device ("nccl 2.28.9"), or empty.
std::string device_backend_version();

}  // namespace shardwright
