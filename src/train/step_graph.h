#pragma once

#include "model/decoder.h"
#include "shardwright/base/stream.h"

namespace shardwright {

/// The forward and backward passes of one step on this rank.
struct Passes {
  std::vector<Batch> batches;
  std::vector<int64_t> row_lengths;  ///< of all batches, end to end
  int64_t targets = 0;               ///< over the whole mesh
};

/// Replays a step's passes as one graph while every rank's steps keep their shape.
///
/// A replay runs none of the engine's host code. So all ranks replay or none does, and the work
/// must leave the engine as the step before left it.
class StepGraph {
 public:
  /// Runs the passes, and fills the tensor with their totals.
  using Work = std::function<void(const Passes&, const at::Tensor& totals)>;

  StepGraph(Group all_ranks, c10::Device device, Work work);

  void run(const Passes& passes, const at::Tensor& totals);
  /// Frees the graph's memory, which nothing else can use. The next step records it again.
  void forget();

 private:
  bool repeats_everywhere(const Passes& passes);
  void replay(const Passes& passes, const at::Tensor& totals);

  Group all_ranks_;
  c10::Device device_;
  Stream stream_;  ///< the default one cannot be recorded
  Work work_;
  std::vector<int64_t> shape_;
  int64_t repeats_ = 0;
  bool has_announced_ = false;

  Passes recorded_;  ///< where the graph reads its inputs
  at::Tensor recorded_totals_;
  std::function<void()> graph_;
};

}  // namespace shardwright
