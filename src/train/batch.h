#pragma once

#include "data/sample_order.h"
#include "model/decoder.h"

namespace shardwright {

/// Turns samples into the tensors of one forward pass.
class BatchMaker {
 public:
  /// With a `dropout_seed`, batches carry keys for dropout.
  BatchMaker(Group context, const DecoderConfig& config, at::Device device,
             std::optional<uint64_t> dropout_seed);

  /// Labels, positions and boundaries are fixed before the tokens are split over context peers.
  /// With no samples the batch has one filler token, for a rank that must only keep in step.
  Batch make(std::span<const Sample> samples) const;

 private:
  Group context_;
  ops::AttentionShape shape_;
  at::Device device_;
  std::optional<uint64_t> dropout_seed_;
};

}  // namespace shardwright
