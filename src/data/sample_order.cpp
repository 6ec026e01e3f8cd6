#include "data/sample_order.h"

#include "base/random.h"

namespace shardwright {

SampleOrder::SampleOrder(const Path& token_file, const DataSettings& settings)
    : file_(token_file), settings_(settings), packing_(file_.row_lengths(), settings) {}

int64_t SampleOrder::batch_size_at(int64_t position, int64_t wanted) const {
  return std::min(wanted, samples_per_epoch() - position % samples_per_epoch());
}

Sample SampleOrder::at(int64_t position) {
  const int64_t epoch = position / samples_per_epoch();
  int64_t sequence = position % samples_per_epoch();
  if (settings_.shuffle) {
    if (std::exchange(shuffled_epoch_, epoch) != epoch) {
      shuffled_ = RandomField(settings_.seed, "epoch", epoch).permutation(samples_per_epoch());
    }
    sequence = shuffled_[sequence];
  }
  Sample sample{position};
  for (const int64_t row : packing_.rows_of(sequence)) sample.rows.push_back(file_.row(row));
  return sample;
}

}  // namespace shardwright
