#pragma once

#include <c10/core/InferenceMode.h>

#include "comm/watchdog.h"
#include "shard/buffer_pool.h"
#include "shardwright/base/stream.h"
#include "shardwright/shard/engine.h"

namespace shardwright {

/// What the units of one engine share.
struct ShardContext {
  explicit ShardContext(ShardGroups shard_groups)
      : groups(std::move(shard_groups)),
        pool(groups.device),
        gather_stream(Stream::side(groups.device)),
        reduce_stream(Stream::side(groups.device)) {}

  Stream compute_stream() const { return Stream::current(groups.device); }

  /// Where shards and their gradients live.
  at::TensorOptions shard_memory(const ShardOptions& options, at::ScalarType dtype) const {
    if (!options.offload || groups.device.is_cpu()) return at::device(groups.device).dtype(dtype);
    return at::device(at::kCPU).dtype(dtype).pinned_memory(true);
  }

  bool uses_point_to_point(const ShardOptions& options) const {
    if (options.transport == Transport::automatic) return groups.shards.is_gloo();
    return options.transport == Transport::point_to_point;
  }

  /// Whether a shard of this size shares a message with others. Below 256 KiB, a Gloo message
  /// costs more than the copy. NCCL launches a unit's messages as one, but each still takes its own
  /// trip round the ranks, which is not worth it for a norm or a bias.
  bool packs(const ShardOptions& options, int64_t shard_bytes) const {
    const int64_t least_alone = uses_point_to_point(options) ? 256 << 10 : 16 << 10;
    return groups.shards.size() > 1 && shard_bytes < least_alone;
  }

  /// Notes a step that every rank must take at this point.
  void announce(const Label& label) const {
    if (Watchdog* watchdog = groups.control.watchdog()) watchdog->record(label);
    if (tracer) tracer(label);
  }

  ShardGroups groups;
  BufferPool pool;
  Stream gather_stream;  ///< casts and gathers, while the unit before computes
  Stream reduce_stream;  ///< reduces and accumulates, while the unit after computes
  std::function<void(const Label&)> tracer;
};

/// Hides the engine's own tensor operations from the caller's autograd, autocast, inference and
/// Python dispatch modes.
class PlainTensorScope {
  c10::InferenceMode inference_{false};
  at::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_modes_{c10::python_ks | c10::autocast_dispatch_keyset};
};

/// Communication and the local work that follows it, overlapped with compute.
class SideWork {
 public:
  /// A device queues `start` and `finish` now, on `side`. The CPU leaves `finish` until join().
  void launch(const Stream& side, const Stream& compute, c10::function_ref<Pending()> start,
              std::function<void()> finish) {
    side.wait(compute);
    const auto on_side = side.use();
    pending_ = start();
    finish_ = std::move(finish);
    if (!side.is_asynchronous()) return;
    complete();
    done_ = side.record();
  }

  /// Later work on `compute` sees the results.
  void join(const Stream& compute) {
    complete();
    compute.wait(std::exchange(done_, {}));
  }

 private:
  void complete() {
    const auto finish = std::exchange(finish_, nullptr);
    pending_.wait();
    if (finish) finish();
  }

  Pending pending_;
  std::function<void()> finish_;
  Event done_;
};

}  // namespace shardwright
