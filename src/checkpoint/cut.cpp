#include "checkpoint/cut.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/check.h"

namespace shardwright::checkpoint {
namespace {

/// Some rows, and the ranks that hold exactly those.
struct Shard {
  RowRange rows;
  std::vector<int64_t> holders;
};

std::vector<Shard> shards_of(const Holding& tensor) {
  std::map<std::pair<int64_t, int64_t>, std::vector<int64_t>> holders;
  for (int64_t rank = 0; rank < std::ssize(tensor.by_rank); ++rank) {
    const RowRange rows = tensor.by_rank[rank];
    if (rows.size() > 0) holders[{rows.begin, rows.end}].push_back(rank);
  }
  std::vector<Shard> shards;
  int64_t next = 0;
  for (auto& [range, ranks] : holders) {
    if (range.first > next) break;
    if (range.first < next) {
      fail<InputError>(
          "ranks {} and {} hold rows of {} that overlap but are not the same. Save shards that "
          "are equal or disjoint.",
          shards.back().holders.front(), ranks.front(), tensor.name);
    }
    shards.push_back({{range.first, range.second}, std::move(ranks)});
    next = range.second;
  }
  if (next != tensor.rows) fail<InputError>("no rank holds row {} of {}", next, tensor.name);
  return shards;
}

size_t replicas_of(const Holding& tensor) {
  const auto holds_first_row = [](RowRange rows) { return rows.begin == 0 && rows.end > 0; };
  return std::count_if(tensor.by_rank.begin(), tensor.by_rank.end(), holds_first_row);
}

double weight_of(const Holding& tensor) {
  return static_cast<double>(tensor.rows) * std::max<int64_t>(tensor.bytes_per_row, 1);
}

/// The tensors lie end to end on the line from 0 to 1, this one from `begin` to `end`. Holder k of
/// n writes what falls between k/n and (k+1)/n.
void share_out(const Shard& shard, double begin, double end, Cut& cut) {
  const auto holders = std::ssize(shard.holders);
  int64_t given = 0;
  for (int64_t k = 0; k < holders; ++k) {
    const double limit = static_cast<double>(k + 1) / holders;
    const bool takes_rest = k + 1 == holders || limit >= end;
    if (!takes_rest && limit <= begin) continue;
    const double fraction = takes_rest ? 1.0 : (limit - begin) / (end - begin);
    const int64_t upto = std::llround(fraction * shard.rows.size());
    if (upto > given) cut.append(shard.holders[k], upto - given);
    given = upto;
  }
}

}  // namespace

void Cut::append(int64_t part, int64_t rows) {
  if (!runs.empty() && runs.back().rows == rows) {
    Run& last = runs.back();
    if (last.count == 1 && part > last.first_part) last.stride = part - last.first_part;
    if (part == last.first_part + last.stride * last.count) {
      ++last.count;
      return;
    }
  }
  runs.push_back({.first_part = part, .rows = rows});
}

RowRange Cut::rows_in(int64_t part) const {
  int64_t start = 0;
  for (const Run& run : runs) {
    const int64_t distance = part - run.first_part;
    if (distance >= 0 && distance % run.stride == 0 && distance / run.stride < run.count) {
      const int64_t begin = start + distance / run.stride * run.rows;
      return {begin, begin + run.rows};
    }
    start += run.count * run.rows;
  }
  return {};
}

std::vector<Slice> Cut::slices(RowRange wanted) const {
  std::vector<Slice> found;
  int64_t start = 0;
  for (const Run& run : runs) {
    const RowRange rows = overlap(wanted, {start, start + run.count * run.rows});
    if (rows.size() > 0) {
      for (int64_t i = (rows.begin - start) / run.rows; start + i * run.rows < rows.end; ++i) {
        const int64_t begin = start + i * run.rows;
        found.push_back({run.first_part + i * run.stride, {begin, begin + run.rows}});
      }
    }
    start += run.count * run.rows;
  }
  return found;
}

RowRange overlap(RowRange a, RowRange b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

std::vector<Cut> plan_cuts(const std::vector<Holding>& tensors) {
  // Tensors with the same number of replicas share a line.
  std::map<size_t, double> lengths;
  std::map<size_t, double> positions;
  for (const Holding& tensor : tensors) lengths[replicas_of(tensor)] += weight_of(tensor);

  std::vector<Cut> cuts;
  for (const Holding& tensor : tensors) {
    const size_t line = replicas_of(tensor);
    const double begin = positions[line];
    const double end = positions[line] += weight_of(tensor);
    Cut& cut = cuts.emplace_back();
    for (const Shard& shard : shards_of(tensor)) {
      share_out(shard, begin / lengths[line], end / lengths[line], cut);
    }
  }
  return cuts;
}

}  // namespace shardwright::checkpoint
