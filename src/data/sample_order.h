#pragma once

#include "data/packing.h"
#include "data/token_file.h"

namespace shardwright {

/// Checkpoints record this. It must rise if a seed would ever give another order.
constexpr int kShuffleVersion = 1;

struct Sample {
  int64_t position;  ///< how many samples the run takes before this one
  std::vector<Row> rows;
};

/// A token file as an endless list of packed sequences, shuffled anew each epoch. The list depends
/// on nothing but the file and the settings, so a position in it is a run's whole data state.
class SampleOrder {
 public:
  SampleOrder(const Path& token_file, const DataSettings& settings);

  int64_t samples_per_epoch() const { return packing_.sequences(); }
  /// How many samples a step at `position` takes: `wanted`, or fewer at the end of an epoch.
  int64_t batch_size_at(int64_t position, int64_t wanted) const;
  /// Its rows live as long as this object.
  Sample at(int64_t position);

 private:
  TokenFile file_;
  DataSettings settings_;
  Packing packing_;
  int64_t shuffled_epoch_ = -1;
  std::vector<int64_t> shuffled_;
};

}  // namespace shardwright
