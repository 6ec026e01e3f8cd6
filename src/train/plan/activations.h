#pragma once

#include "train/plan/workload.h"

namespace shardwright::plan {

/// A block's activations in one pass, in bytes.
struct Activations {
  int64_t kept = 0;     ///< from its forward to its backward
  int64_t passing = 0;  ///< the most that it holds beside those, while it runs
};

Activations activations_of(const Block& block, const Workload& work, const Choice& choice);

}  // namespace shardwright::plan
