#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "shardwright/base/stream.h"

namespace shardwright {

enum class Activity {
  step,
  forward,
  backward,
  optimizer,
  wait,      ///< compute stands still until other ranks' messages are through
  transfer,  ///< messages are in flight beside compute
};

struct Range {
  Activity activity;
  std::string name;
  Event start;
  Event end;
};

/// While one lives, it collects the Spans of the whole process. On a device their times are those
/// of events, so nothing waits until they are read. There is one at a time.
class Timeline {
 public:
  explicit Timeline(c10::Device device);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  /// At first it keeps waits alone. Call this between steps.
  void keep_everything(bool on) { keeps_everything_ = on; }
  /// The ranges that have ended since the last call.
  std::vector<Range> take();

 private:
  friend class Span;
  bool keeps(Activity activity) const;

  c10::Device device_;
  bool keeps_everything_ = false;
  std::mutex mutex_;  // autograd has threads of its own on a device
  std::vector<Range> ranges_;
};

/// A range of the current stream's work, from here to end(). Without a Timeline it does nothing.
class Span {
 public:
  /// Whether a span of `activity` that began now would be kept.
  static bool is_wanted(Activity activity);

  Span() = default;
  Span(Activity activity, std::string_view name);
  Span(Span&& other) noexcept : open_(std::exchange(other.open_, std::nullopt)) {}
  Span& operator=(Span&& other) noexcept;
  ~Span() { end(); }

  void end() noexcept;

 private:
  std::optional<Range> open_;
};

/// While it lives, this thread queues work on a side stream, whose waits hold nothing up.
class BesideCompute {
 public:
  BesideCompute();
  BesideCompute(const BesideCompute&) = delete;
  BesideCompute& operator=(const BesideCompute&) = delete;
  ~BesideCompute();
};

/// Blocks until the device has passed them all.
double seconds_waited(const std::vector<Range>& ranges);

}  // namespace shardwright
