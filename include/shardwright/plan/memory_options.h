#pragma once

#include "shardwright/models/sharded_weights.h"

namespace shardwright {

/// What stays in host memory: the optimizer's state, or weights and gradients too.
enum class Offload { none, optimizer, all };

/// The settings that trade speed for memory. Those that are left open become the fastest that fit.
struct MemoryOptions {
  std::optional<int64_t> micro_batch;  ///< sequences in one forward on one rank
  std::optional<Recompute> recompute;
  std::optional<Offload> offload;
  std::optional<bool> reshard;  ///< after forward
  std::optional<bool> defer;    ///< gradients are reduced after the last micro-batch alone
  /// Of one GPU and of one host, in place of what they have.
  std::optional<int64_t> gpu_bytes;
  std::optional<int64_t> host_bytes;
  bool shares_gpus = false;                 ///< a host has fewer GPUs than ranks
  int64_t taken_bytes = 0;                  ///< of this rank's device, by another model
  std::optional<bool> offload_activations;  ///< see ModelOptions
  std::optional<bool> tiled_mlp;            ///< likewise
};

}  // namespace shardwright
