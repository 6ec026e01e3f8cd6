#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>

#include <chrono>
#include <optional>

namespace shardwright {

class Stream;

/// A point in a stream's work. On CPU, where work is done when its call returns, it is empty.
class Event {
 public:
  /// Blocks the host until the device has reached the point.
  void synchronize() const;
  /// Whether it has, without waiting.
  bool is_reached() const { return !event_ || event_->query(); }
  /// Blocks until it has. Both events must come from record_time().
  double seconds_since(const Event& earlier) const;

 private:
  friend class Stream;
  std::optional<c10::Event> event_;
  std::chrono::steady_clock::time_point host_time_;
};

/// A queue of device work, for any kind of device. On CPU every operation does nothing.
class Stream {
 public:
  static Stream current(c10::Device device);
  /// A high-priority stream for work that should overlap with compute.
  static Stream side(c10::Device device) { return from_pool(device, /*is_urgent=*/true); }
  /// One for compute that cannot run on the default stream.
  static Stream ordinary(c10::Device device) { return from_pool(device, /*is_urgent=*/false); }

  /// Whether work runs after the call that queued it has returned.
  bool is_asynchronous() const { return stream_.has_value(); }

  Event record() const;
  /// An event that also notes when it is reached.
  Event record_time() const;
  /// Later work on this stream waits for `event`. The host does not.
  void wait(const Event& event) const;
  void wait(const Stream& other) const { wait(other.record()); }
  /// Makes this the current stream while the result lives.
  [[nodiscard]] c10::OptionalStreamGuard use() const { return c10::OptionalStreamGuard(stream_); }

 private:
  static Stream from_pool(c10::Device device, bool is_urgent);

  std::optional<c10::Stream> stream_;
};

}  // namespace shardwright
