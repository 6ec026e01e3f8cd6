#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwright/base/rows.h"

namespace shardwright::checkpoint {

/// The rows of a tensor that one part stores. A part is what one rank writes.
struct Slice {
  int64_t part = 0;
  RowRange rows;
};

/// `count` slices of `rows` rows each, in the parts first_part, first_part + stride, and so on.
struct Run {
  int64_t first_part = 0;
  int64_t stride = 1;
  int64_t count = 1;
  int64_t rows = 0;
};

/// Which parts store which rows of one tensor, from row 0 on; no part comes twice. An evenly
/// sharded tensor takes two runs at most, on any number of ranks.
struct Cut {
  std::vector<Run> runs;

  /// Gives the next `rows` rows to `part`.
  void append(int64_t part, int64_t rows);
  /// Empty if the part stores none.
  RowRange rows_in(int64_t part) const;
  /// The whole slices that overlap `wanted`, in order.
  std::vector<Slice> slices(RowRange wanted) const;
};

RowRange overlap(RowRange a, RowRange b);

/// How one tensor lies in the memory of a job.
struct Holding {
  std::string name;
  int64_t rows = 0;
  int64_t bytes_per_row = 0;
  std::vector<RowRange> by_rank;
};

/// Decides which rank writes which rows. Each row is written once, by a rank that holds it, and
/// replicas get equal shares that are contiguous in the order of `tensors`, so that flat buffers
/// stay whole. Throws InputError if ranks' rows leave a gap, or overlap without being equal.
std::vector<Cut> plan_cuts(const std::vector<Holding>& tensors);

}  // namespace shardwright::checkpoint
