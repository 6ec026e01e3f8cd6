#pragma once

#include "data/sample_order.h"
#include "model/decoder.h"

namespace shardwright {

/// The most of each kind that a step has in any pass.
struct StepSize {
  int64_t passes = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t documents = 0;
  int64_t longest = 0;

  static constexpr std::array kKinds{&StepSize::passes, &StepSize::tokens, &StepSize::targets,
                                     &StepSize::documents, &StepSize::longest};
};

/// This rank's samples of a global batch, with the counts of the whole batch.
struct Share {
  std::span<const Sample> samples_of(int64_t pass) const;
  StepSize size() const;

  std::vector<Sample> samples;
  int64_t micro_batch = 1;
  int64_t passes = 0;  ///< the same on every rank
  int64_t targets = 0;
  int64_t tokens = 0;
};

/// The forward and backward passes of one step on this rank.
struct Passes {
  std::vector<Batch> batches;
  double scale = 1;  ///< of each loss
};

/// Turns samples into the tensors of forward passes.
class BatchMaker {
 public:
  /// With a `dropout_seed`, batches carry keys for dropout.
  BatchMaker(Group context, const DecoderConfig& config, at::Device device,
             std::optional<uint64_t> dropout_seed);

  /// Labels, positions and boundaries are fixed before the tokens are split over context peers.
  /// With no samples the batch has one filler token, for a rank that must only keep in step.
  Batch make(std::span<const Sample> samples) const;
  Passes make_passes(const Share& share) const;
  /// All steps that fit `room` get tensors of the same shapes, and the same scale: fillers make up
  /// the tokens and documents, and the targets have weights. For a context group of one.
  Passes make_padded_passes(const Share& share, const StepSize& room) const;

 private:
  Group context_;
  ops::AttentionShape shape_;
  at::Device device_;
  std::optional<uint64_t> dropout_seed_;
};

}  // namespace shardwright
