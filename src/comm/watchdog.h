#pragma once

#include <condition_variable>
#include <mutex>
#include <span>
#include <thread>

#include "comm/status_board.h"
#include "shardwright/base/stream.h"

namespace shardwright {

/// Gets the diagnosis of a hang that no exception can end, as when the host is blocked on a device
/// whose collective never completes. It runs on a watchdog's thread, and may end the process.
using HangHandler = std::function<void(const std::string&)>;

/// The default, which an empty handler restores, logs a warning.
void set_hang_handler(HangHandler handler);

/// Gives every wait on a mesh a deadline and explains those that go wrong.
///
/// The engine records each step that all ranks must take alike. When a wait has lasted a second, a
/// thread posts it and the latest steps to the store, and compares them with the next rank's. Two
/// different steps at one position mean that the ranks have diverged, and every wait is ended at
/// once. At the deadline, the ranks that have posted no wait are those that never arrived.
class Watchdog {
  using Clock = std::chrono::steady_clock;

 public:
  using Works = std::span<const c10::intrusive_ptr<c10d::Work>>;

  /// While it lives, the host is blocked on other ranks: in `works`, or in a call of `backend`.
  class HostWait {
   public:
    /// Throws CommError if the mesh has failed. With a null watchdog, it only words the error.
    HostWait(Watchdog* watchdog, const Label& label, Works works = {},
             c10d::Backend* backend = nullptr);
    HostWait(const HostWait&) = delete;
    HostWait& operator=(const HostWait&) = delete;
    ~HostWait();

    /// Throws CommError with the best explanation there is for `cause`, the back end's own words.
    [[noreturn]] void fail(const std::string& cause) const;

   private:
    friend class Watchdog;
    Watchdog* watchdog_;
    const Label& label_;
    Works works_;
    c10d::Backend* backend_;
    Clock::time_point since_;
  };

  /// `world.store` is under a prefix of the watchdog's own.
  explicit Watchdog(const World& world);
  ~Watchdog();

  void record(const Label& step);
  /// A hash of every step so far: equal on ranks that have done the same.
  uint64_t digest() const;
  /// For ranks whose digests differ: all call it, and it throws the first difference.
  [[noreturn]] void report_divergence();

  /// The current stream of `device` has just been made to wait for `label`, and the host goes on.
  void follow_device(c10::Device device, const Label& label);

  bool has_failed() const;
  /// Throws CommError if any rank has explained a failure of the mesh. It asks the store.
  void throw_if_any_rank_failed();

 private:
  struct DeviceWait {
    Label label;
    c10::Device device;
    Event passed;
    Clock::time_point since;
  };

  /// The wait that has held this rank up for longest.
  struct Holdup {
    Label label;
    Clock::duration waited;
    bool is_overdue;
  };

  void run();
  void forget_passed_device_waits();
  std::optional<Holdup> find_holdup() const;
  /// Returns whether the mesh has failed.
  bool inquire(const std::optional<Holdup>& holdup);
  void end_waits();

  // These three need `board_mutex_`.
  std::optional<std::string> find_verdict(const Label& label);
  std::string explain_deadline(const Holdup& holdup);
  std::string explain_loss(const Holdup& holdup, const std::string& cause);

  StepHistory steps() const;
  void set_failure(const std::string& failure);
  void throw_if_failed();

  const int rank_;
  const std::chrono::milliseconds timeout_;
  const std::chrono::milliseconds patience_;  ///< a shorter wait costs no traffic
  const std::chrono::milliseconds period_;

  std::mutex board_mutex_;  // taken before mutex_
  StatusBoard board_;

  // Only the thread uses these two.
  std::deque<DeviceWait> device_waits_;
  Clock::time_point device_moved_;

  mutable std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  bool stopping_ = false;
  StepHistory steps_;
  uint64_t digest_ = 0;
  std::vector<const HostWait*> host_waits_;
  std::vector<DeviceWait> new_device_waits_;
  std::optional<std::string> failure_;
  bool failure_was_thrown_ = false;
  std::thread thread_;
};

}  // namespace shardwright
