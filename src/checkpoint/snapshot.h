#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shardwright/base/stream.h"

namespace shardwright::checkpoint {

/// Host memory that holds one snapshot at a time, and is kept for the next. It is pinned if the
/// values come from a device.
class SnapshotBuffer {
 public:
  /// Replaces each list of flat byte tensors by copies with the same bytes, end to end. Copies from
  /// a device are queued on its current stream, and are whole once the events have passed.
  [[nodiscard]] std::vector<Event> capture(const std::vector<std::vector<at::Tensor>*>& lists);

 private:
  struct Copy {
    at::Tensor to;
    at::Tensor from;
  };

  /// Up to `nbytes` of memory at the cursor.
  at::Tensor take(int64_t nbytes);
  /// The memory from `begin` to the cursor.
  std::vector<at::Tensor> taken_since(int64_t begin) const;
  static void run(const std::vector<Copy>& copies);

  std::vector<at::Tensor> chunks_;
  int64_t cursor_ = 0;
  bool pinned_ = false;
};

}  // namespace shardwright::checkpoint
