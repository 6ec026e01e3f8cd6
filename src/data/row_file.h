#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace shardwright {

constexpr int32_t kNoTarget = -100;

/// One document. Token i predicts label i + 1, so the first label is never a target.
struct Row {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;
  /// What the spans point into, where the file holds its ids in another type.
  std::shared_ptr<const std::vector<int32_t>> converted;

  int64_t size() const { return std::ssize(tokens); }
  int64_t targets() const {
    return std::count_if(labels.begin() + 1, labels.end(),
                         [](int32_t label) { return label != kNoTarget; });
  }
};

/// Tokenized rows on disk, which are read where they lie.
class RowFile {
 public:
  virtual ~RowFile() = default;

  virtual int64_t rows() const = 0;
  /// It lives as long as this object.
  virtual Row row(int64_t index) const = 0;
  /// Appends each row's length, without reading any token.
  virtual void append_lengths(std::vector<int64_t>& lengths) const = 0;
};

}  // namespace shardwright
