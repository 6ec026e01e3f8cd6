#pragma once

#include <array>
#include <vector>

#include "shardwright/base/stream.h"
#include "shardwright/optim/adamw_update.h"

namespace shardwright {

/// AdamW on state that lives in host memory. Chunks pass through a ring of device buffers, so that
/// one is uploaded and another downloaded while a third is updated.
///
/// Note [Either side may take a chunk]
/// The link is the limit. So while the ring is full, the host updates chunks whose weights it
/// holds too. Its loops and the device's kernel give the same bits, so timing changes no result.
class StreamedUpdate {
 public:
  static constexpr int kSlots = 4;
  static constexpr int64_t kSlotBytes = 64 << 20;

  explicit StreamedUpdate(c10::Device device, int64_t slot_bytes = kSlotBytes);
  StreamedUpdate(const StreamedUpdate&) = delete;
  StreamedUpdate& operator=(const StreamedUpdate&) = delete;
  ~StreamedUpdate();

  /// A global norm. Only an update of slices that are all on the host needs it there.
  struct Norm {
    at::Tensor on_device;
    at::Tensor on_host;
    double max = 0;
  };

  /// As adamw_update, for slices whose moments alone are on the host. The host does not wait.
  void update_with_moments_on_host(std::span<const AdamWSlice> slices, const Norm& norm);
  /// The same for slices that are all on the host, where no copy may be using them. The current
  /// stream may read them afterwards.
  void update_on_host(std::span<const AdamWSlice> slices, const Norm& norm);
  /// Blocks until the host may read what was updated.
  void wait() const { download_.record().synchronize(); }
  /// Call it before the first update of a step: each reads what the one before has written.
  void begin_step() const { upload_.wait(download_); }

 private:
  using Tensors = std::span<at::Tensor AdamWSlice::*const>;

  struct Slot {
    at::Tensor buffer;
    Event downloaded;
  };

  std::vector<AdamWSlice> cut(const AdamWSlice& slice, Tensors on_host) const;
  void send(const AdamWSlice& chunk, Tensors on_host, const Norm& norm);

  c10::Device device_;
  int64_t slot_bytes_;
  Stream upload_;
  Stream download_;
  std::array<Slot, kSlots> ring_;
  size_t sent_ = 0;
};

}  // namespace shardwright
