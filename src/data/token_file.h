#pragma once

#include <span>

#include "shardwright/base/safetensors.h"

namespace shardwright {

constexpr int32_t kNoTarget = -100;

/// One document. Token i predicts label i + 1, so the first label is never a target.
struct Row {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;

  int64_t size() const { return std::ssize(tokens); }
  int64_t targets() const;
};

/// A memory-mapped file of tokenized rows, as docs/data.md specifies.
class TokenFile {
 public:
  /// Throws InputError if it is no token file that this version reads.
  explicit TokenFile(const Path& path);

  int64_t rows() const { return std::ssize(offsets_) - 1; }
  Row row(int64_t index) const;
  std::vector<int64_t> row_lengths() const;

 private:
  template <typename T>
  std::span<const T> mapped(const std::string& name);

  SafetensorsFile file_;
  std::span<const int64_t> offsets_;
  std::span<const int32_t> tokens_;
  std::span<const int32_t> labels_;
};

}  // namespace shardwright
