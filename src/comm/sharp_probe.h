#pragma once

#include "comm/nccl_seam.h"
#include "shardwright/comm/group.h"

namespace shardwright {

/// The group that is to ask for SHARP, before it is made.
struct SharpSite {
  Nccl* nccl;  ///< null on the CPU
  c10::Device device;
  int size;
  /// Makes the group, with or without its communicator's own setting.
  std::function<Group(bool collnet)> connect;
  Group all_ranks;  ///< on the host
};

struct SharpOutcome {
  SharpReport report;
  GroupRole role;
};

/// Makes the group with SHARP asked for, runs the collective that training runs on it, and learns
/// what NCCL chose. All ranks call it. Rank 0 logs the summary; under `require`, all throw it as an
/// InputError unless every such group of the mesh has SHARP.
SharpOutcome probe_sharp(const SharpOptions& options, const SharpSite& site);

}  // namespace shardwright
