#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "shardwright/comm/group.h"
#include "shardwright/comm/world.h"

namespace shardwright {

/// Explains the waits on a mesh that go wrong, at no cost to those that don't.
///
/// The engine records each step that all ranks must take alike. When a wait has lasted a second, a
/// thread posts the latest steps to the store and compares them with the next rank's. Two different
/// steps at one position mean that the ranks have diverged, and every wait is ended at once. At the
/// deadline, the ranks that have posted no wait are those that never arrived.
class Watchdog {
 public:
  /// `world.store` is under a prefix of the watchdog's own.
  explicit Watchdog(World world);
  ~Watchdog();

  void record(const Label& step);
  /// A hash of every step so far: equal on ranks that have done the same.
  uint64_t digest() const;
  /// Waits for `work`. If that fails, throws CommError with the best explanation there is.
  void watch(c10d::Work& work, const Label& label);
  /// For ranks whose digests differ: all call it, and it throws the first difference.
  [[noreturn]] void report_divergence();

 private:
  using Clock = std::chrono::steady_clock;

  struct Status {
    bool waiting = false;
    int64_t step_count = 0;
    std::deque<Label> latest_steps;
  };

  void run();
  void post(const Status& status);
  std::optional<Status> posted_by(int rank);
  /// Posts this rank's status, and returns a divergence that it or any other rank has found.
  std::optional<std::string> look_for_divergence(const Status& mine);
  std::string explain(const Label& label, const std::string& cause, Clock::duration waited);
  Status snapshot() const;

  World world_;
  mutable std::mutex mutex_;  // guards all below
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  Status status_;
  uint64_t digest_ = 0;
  c10d::Work* awaited_ = nullptr;
  Clock::time_point waiting_since_;
  std::thread thread_;
};

}  // namespace shardwright
