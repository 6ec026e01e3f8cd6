#pragma once

#include "blocks/block.h"
#include "shardwright/models/model.h"
#include "shardwright/plan/memory_options.h"

/// What a job will need, worked out from its model's description. All figures are those of rank 0,
/// which has the largest shards and the most sequences.
namespace shardwright::plan {

/// The settings that trade speed for memory. They change a result only by rounding.
struct Choice {
  int64_t micro_batch = 1;
  Recompute recompute = Recompute::none;
  Offload offload = Offload::none;
  bool reshard = true;
  bool defer = false;            ///< gradients are reduced after the last micro-batch alone
  bool keeps_fp8_casts = false;  ///< of the weights, through a step
  bool offloads_activations = false;
  bool tiled_mlp = false;

  bool offloads() const { return offload != Offload::none || offloads_activations; }
};

/// All else that bears on memory and traffic.
struct Setup {
  std::shared_ptr<const Model> model;
  ModelOptions options;  ///< what a Choice covers is not read from here
  bool on_cpu = true;
  bool on_gloo = true;
  int64_t ranks = 1;
  int64_t replicas = 1;
  int64_t context = 1;
  int64_t seq_len = 1;
  int64_t global_batch = 1;
  int64_t ranks_on_host = 0;  ///< 0 if it is unknown, or differs
  bool cuda_graphs = false;
  bool uses_muon = false;
};

/// Counts of elements. A shard's include its padding. A quantized weight counts as the elements of
/// the compute dtype that have as many bytes.
struct UnitSize {
  std::string path;
  int64_t ranks = 1;  ///< that it is cut over
  int64_t frozen_shard = 0;
  int64_t trained_shard = 0;
  int64_t packed_shard = 0;  ///< of both kinds: what shares a message
  int64_t slots = 0;         ///< the flat gradient, with the gaps that align its parts
  int64_t packed_slots = 0;
  int64_t packed_gaps = 0;
  int64_t padded_trained_shard = 0;  ///< of the weights whose rows the ranks don't divide
  bool is_last_called = false;       ///< so backward starts with it
  bool is_embedding = false;
  bool is_inside_a_layer = false;
  bool ends_its_layer = false;

  int64_t shard() const { return frozen_shard + trained_shard; }
  bool has_backward() const { return !is_embedding || trained_shard > 0; }
};

/// Where a block of the description runs.
struct Place {
  size_t unit = 0;
  std::optional<size_t> layer;
};

/// One event of a forward. `index` is a unit's, or for `compute` a block's.
struct Stage {
  enum class Kind { enter, compute, leave };

  Kind kind;
  size_t index;
};

/// A model cut into units, on a mesh.
struct Workload : Setup {
  explicit Workload(Setup setup);

  int64_t shard_ranks() const { return ranks / replicas; }
  int64_t expert_ranks() const { return std::max(options.expert_parallel, 1); }
  std::vector<int> expert_rank_choices() const;
  int64_t sequences() const;
  int64_t micro_batches(const Choice& choice) const;
  /// Of the largest micro-batch.
  Load load(const Choice& choice) const;
  /// Of each block, with what full recompute makes of them.
  std::vector<Cost> costs(const Load& load, const Choice& choice) const;

  /// On the CPU, offload moves nothing.
  Offload offload(const Choice& choice) const { return on_cpu ? Offload::none : choice.offload; }
  /// Whether the unit is freed after forward, and gathered again for backward.
  bool gathers_twice(size_t unit, const Choice& choice) const;

  /// Whether the update writes the trained weights in bf16 too. On one rank that copy takes the
  /// gathered weights' place; in host memory it halves the uploads.
  bool keeps_cast(const Choice& choice) const;
  /// Whether each step starts without gradients. A graph needs them to stay where they are, pinned
  /// memory is slow to get, and on the CPU the heap would only be cut up.
  bool frees_gradients(const Choice& choice) const {
    return !on_cpu && !cuda_graphs && choice.offload != Offload::all;
  }
  /// The model's options under this choice.
  ModelOptions options_for(const Choice& choice) const;
  /// Of a gradient's element as it is sent.
  int64_t wire_bytes(const Choice& choice) const;

  int64_t compute_bytes() const;
  int64_t state_bytes() const;
  bool exchanges_gradients() const;
  /// Of the unit's shards, in the dtypes in which they are kept.
  int64_t stored_bytes(const UnitSize& unit) const;
  /// What a gather's shared message is padded by.
  int64_t packing_bytes(const UnitSize& unit) const;

  ModelDescription description;
  std::vector<UnitSize> units;  ///< the root is the first
  std::vector<Place> places;
  std::vector<Stage> forward;
  int64_t parameters = 0;
  int64_t trained_parameters = 0;
  int64_t fp8_weights = 0;
  int64_t carried_bytes = 0;  ///< on the host
  int64_t muon_shard = 0;     ///< the elements of this rank that have one moment and not two
  int64_t largest_muon_matrix = 0;

 private:
  void check_experts() const;
  void add_to(UnitSize& unit, const WeightInfo& weight);
  void place_blocks();
};

}  // namespace shardwright::plan
