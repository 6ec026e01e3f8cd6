#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>
#include <vector>

#include "shardwright/base/stream.h"

namespace shardwright::checkpoint {

/// Host memory that holds one snapshot at a time, and is kept for the next. It is pinned if the
/// values come from a device.
class SnapshotBuffer {
 public:
  struct InFlight {
    std::optional<c10::Device> device;  ///< one of those that copy
    std::vector<Event> done;
  };

  /// Replaces each list of flat byte tensors by copies with the same bytes, end to end. Copies from
  /// a device follow its current stream's work on a stream of their own, and are whole once the
  /// events have passed.
  [[nodiscard]] InFlight capture(const std::vector<std::vector<at::Tensor>*>& lists);
  /// Has the current streams wait for them, so that the sources may be changed or freed.
  void finish();

 private:
  struct Copy {
    at::Tensor to;
    at::Tensor from;
  };

  /// Up to `nbytes` of memory at the cursor.
  at::Tensor take(int64_t nbytes);
  /// The memory from `begin` to the cursor.
  std::vector<at::Tensor> taken_since(int64_t begin) const;
  void run(const std::vector<Copy>& copies);

  std::vector<at::Tensor> chunks_;
  std::unordered_map<c10::Device, Stream> streams_;
  std::vector<at::Tensor> sources_;  ///< on a device, until finish()
  int64_t cursor_ = 0;
  bool pinned_ = false;
};

}  // namespace shardwright::checkpoint
