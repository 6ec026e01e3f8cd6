#pragma once

#include <array>
#include <deque>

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

  /// As adamw_update, but it returns when all is done. The slices' moments and steps are on the
  /// host; those of `all_on_host` have their weights and gradients there too.
  void run(std::span<const AdamWSlice> moments_on_host, std::span<const AdamWSlice> all_on_host,
           const at::Tensor& norm, double max_norm);

 private:
  struct Chunk {
    AdamWSlice slice;  ///< with a step of its own, which is thrown away
    bool all_on_host;
  };

  struct Slot {
    at::Tensor buffer;
    Event downloaded;
  };

  void cut(const AdamWSlice& slice, bool all_on_host, std::deque<Chunk>& chunks) const;
  void send(Slot& slot, const Chunk& chunk, const at::Tensor& norm, double max_norm);

  c10::Device device_;
  int64_t slot_bytes_;
  Stream upload_;
  Stream download_;
  std::array<Slot, kSlots> ring_;
};

}  // namespace shardwright
