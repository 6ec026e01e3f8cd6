#pragma once

#include <map>
#include <mutex>
#include <span>

#include "ops/attention.h"

namespace shardwright::ops {

/// Times attention kernels on each new kind of call, and remembers the fastest. Any thread.
class AttentionTuner {
 public:
  /// The seconds that `work` takes on `device`.
  using Timer = std::function<double(at::Device device, const std::function<void()>& work)>;

  static double time_on_stream(at::Device device, const std::function<void()>& work);

  explicit AttentionTuner(Timer timer = time_on_stream) : timer_(std::move(timer)) {}

  /// Forward and backward count together even if this call needs no gradient, so that a layer that
  /// is run again meets the same kernel. Only a new kind of call waits for the device.
  const AttentionKernel& fastest(const AttentionCall& call,
                                 std::span<const AttentionKernel> kernels);

 private:
  double seconds_of(const AttentionKernel& kernel, const AttentionCall& call) const;
  size_t measure(const AttentionCall& call, std::span<const AttentionKernel> kernels) const;

  Timer timer_;
  std::mutex mutex_;
  std::map<std::vector<int64_t>, size_t> winners_;
};

}  // namespace shardwright::ops
