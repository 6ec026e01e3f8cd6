#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

namespace shardwright {

enum class Reduction {
  automatic,  ///< `exchange` on Gloo, else `sum`
  sum,        ///< the back end's reduce-scatter, in `reduce_dtype`
  exchange,   ///< each owner is sent its rows as they are, and adds them up in rank order
};

enum class Transport {
  automatic,       ///< `point_to_point` on Gloo, else `collective`
  point_to_point,  ///< sends and receives
  collective,      ///< one coalesced all-gather for each unit
};

/// How a unit is gathered and reduced. No option changes the result beyond rounding.
struct ShardOptions {
  /// Floating parameters are cast to this for compute. The default is their own dtype.
  std::optional<at::ScalarType> compute_dtype;
  /// What `sum` adds in. The default is the shard's dtype.
  std::optional<at::ScalarType> reduce_dtype;
  /// Free the full parameters after forward, and gather them again for backward.
  bool reshard_after_forward = true;
  /// Keep shards and their gradients in host memory.
  bool offload = false;
  /// Gradients are summed over all ranks and multiplied by this. The default takes the mean.
  std::optional<double> gradient_scale;
  Reduction reduction = Reduction::automatic;
  Transport transport = Transport::automatic;
  /// If above 1, resharding after forward leaves one copy of the unit spread over each run of this
  /// many ranks, such as a node's, so that backward gathers only among them.
  int reshard_over = 0;
  /// Keep each trained shard in bf16 too, if that is the compute dtype. AdamW writes that copy, and
  /// gathers send it. Whoever else changes a shard after its first gather calls forget_casts().
  bool keep_cast = false;
};

/// What the next backward does. To accumulate gradients, change nothing: they add up in the shards.
/// Turning these off for all but the last backward of a step trades memory for traffic.
struct BackwardSettings {
  /// If false, each rank keeps its full gradients and sends nothing.
  bool reduce_gradients = true;
  /// If false, gradients are reduced over shards but not yet over replicas.
  bool sync_replicas = true;
  /// If false, the full parameters stay for the next forward. The shards must not change meanwhile.
  bool reshard_after_backward = true;
  /// If false, the host does not wait for offloaded gradients, and must not touch them yet.
  bool wait_for_offload = true;
};

}  // namespace shardwright
