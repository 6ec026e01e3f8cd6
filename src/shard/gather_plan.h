#pragma once

#include "shard/context.h"

namespace shardwright {

/// Brings a unit's full parameters into one buffer, where they lie in order.
///
/// A parameter's place is [ranks, padded shard]. This rank casts its shard into its own row, and
/// the other ranks' rows arrive in theirs, so nothing is copied afterwards but the packed ones.
class GatherPlan {
 public:
  enum class State { sharded, gathering, gathered };

  GatherPlan(Unit& unit, ShardContext& context);

  State state() const { return state_; }
  void start();
  /// Starts if need be. Afterwards the compute stream may read the full parameters.
  void wait();
  void release();

 private:
  struct Place {
    ShardedParameter* parameter;
    int64_t bytes;                     ///< of one rank's row
    std::optional<int64_t> packed_at;  ///< its column in the shared message
    at::Tensor rows;                   ///< while not sharded
  };

  void carve(Carver& carver);
  Pending post();
  void unpack();

  ShardContext& context_;
  Label label_;
  bool point_to_point_;
  std::vector<Place> places_;
  /// These need no buffer: one rank holds all of each, on the device and in the compute dtype.
  std::vector<ShardedParameter*> whole_;
  int64_t packed_bytes_ = 0;
  int64_t buffer_bytes_ = 0;

  State state_ = State::sharded;
  at::Tensor buffer_;
  at::Tensor packed_;
  SideWork work_;
};

}  // namespace shardwright
