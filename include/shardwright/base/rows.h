#pragma once

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <cstdint>

namespace shardwright {

/// Rows [begin, end) of a tensor's dimension 0. A scalar counts as one row of one element.
struct RowRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const RowRange&) const = default;
};

constexpr int64_t ceil_div(int64_t count, int64_t divisor) {
  return (count + divisor - 1) / divisor;
}

inline int64_t row_count(c10::IntArrayRef shape) {
  return shape.empty() ? 1 : shape.front();
}

/// The number of elements in one row.
inline int64_t row_width(c10::IntArrayRef shape) {
  int64_t width = 1;
  for (size_t dim = 1; dim < shape.size(); ++dim) width *= shape[dim];
  return width;
}

/// The rows that `rank` owns, as torch.chunk and Shard(0) cut them. The last ranks may own none.
inline RowRange shard_rows(int64_t rows, int rank, int ranks) {
  const int64_t most = ceil_div(rows, ranks);
  return {std::min(rows, most * rank), std::min(rows, most * (rank + 1))};
}

}  // namespace shardwright
