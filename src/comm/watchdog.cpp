#include "comm/watchdog.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/check.h"
#include "base/device_graph.h"
#include "shardwright/base/log.h"

namespace shardwright {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr size_t kStepsKept = 4096;
/// How long a rank listens for the verdict of another that has reached its deadline first.
constexpr int kPeriodsForAVerdict = 5;

std::mutex handler_mutex;
HangHandler hang_handler;

void report_hang(const std::string& diagnosis) {
  const std::lock_guard lock(handler_mutex);
  hang_handler ? hang_handler(diagnosis) : log_warning(diagnosis);
}

/// A back end of the caller's aborts the process at the timeout itself, so this comes earlier.
milliseconds device_deadline(milliseconds timeout) {
  return timeout - std::min<milliseconds>(timeout / 10, seconds(10));
}

template <typename Abortable>
void try_to_abort(Abortable& target) {
  try {
    target.abort();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Gloo can abort only sends and receives. Other waits end when the first rank exits.
  }
}

}  // namespace

void set_hang_handler(HangHandler handler) {
  const std::lock_guard lock(handler_mutex);
  hang_handler = std::move(handler);
}

Watchdog::HostWait::HostWait(Watchdog* watchdog, const Label& label, Works works,
                             c10d::Backend* backend)
    : watchdog_(watchdog), label_(label), works_(works), backend_(backend), since_(Clock::now()) {
  if (watchdog_ == nullptr) return;
  std::unique_lock lock(watchdog_->mutex_);
  if (!watchdog_->failure_) {
    watchdog_->host_waits_.push_back(this);
    return;
  }
  lock.unlock();
  watchdog_->throw_if_failed();
}

Watchdog::HostWait::~HostWait() {
  if (watchdog_ == nullptr) return;
  const std::lock_guard lock(watchdog_->mutex_);
  std::erase(watchdog_->host_waits_, this);
}

void Watchdog::HostWait::fail(const std::string& cause) const {
  if (watchdog_ != nullptr) {
    const Clock::duration waited = Clock::now() - since_;
    const Holdup holdup{label_, waited, waited >= watchdog_->timeout_ * 9 / 10};
    const std::lock_guard lock(watchdog_->board_mutex_);
    watchdog_->throw_if_failed();
    watchdog_->set_failure(holdup.is_overdue ? watchdog_->explain_deadline(holdup)
                                             : watchdog_->explain_loss(holdup, cause));
    watchdog_->throw_if_failed();
  }
  throw CommError(fmt::format("'{}' failed: {}", label_, cause));
}

Watchdog::Watchdog(const World& world)
    : rank_(world.rank),
      timeout_(world.timeout),
      patience_(std::clamp<milliseconds>(world.timeout / 4, milliseconds(2), seconds(1))),
      period_(patience_ / 2),
      board_(world) {
  thread_ = std::thread([this] { run(); });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Watchdog::record(const Label& step) {
  const std::lock_guard lock(mutex_);
  digest_ = digest_ * 0x100000001b3 + std::hash<Label>()(step);
  ++steps_.count;
  steps_.latest.push_back(step);
  if (steps_.latest.size() > kStepsKept) steps_.latest.pop_front();
}

uint64_t Watchdog::digest() const {
  const std::lock_guard lock(mutex_);
  return digest_;
}

StepHistory Watchdog::steps() const {
  const std::lock_guard lock(mutex_);
  return steps_;
}

// An event, because holding on to the back end's work would keep its tensors alive.
void Watchdog::follow_device(c10::Device device, const Label& label) {
  if (is_recording_graph()) return;
  DeviceWait wait{label, device, Stream::current(device).record(), Clock::now()};
  const std::lock_guard lock(mutex_);
  if (!failure_) new_device_waits_.push_back(std::move(wait));
}

bool Watchdog::has_failed() const {
  const std::lock_guard lock(mutex_);
  return failure_.has_value();
}

void Watchdog::set_failure(const std::string& failure) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = failure;
}

void Watchdog::throw_if_failed() {
  const std::lock_guard lock(mutex_);
  if (!failure_) return;
  failure_was_thrown_ = true;
  changed_.notify_one();
  throw CommError(*failure_);
}

void Watchdog::throw_if_any_rank_failed() {
  const std::lock_guard lock(board_mutex_);
  try {
    if (const auto verdict = board_.verdict()) set_failure(*verdict);
  } catch (const CommError&) {  // NOLINT(bugprone-empty-catch)
    // Without the store, no other rank's word can be had.
  }
  throw_if_failed();
}

void Watchdog::run() {
  for (bool failed = false; !failed;) {
    {
      std::unique_lock lock(mutex_);
      if (changed_.wait_for(lock, period_, [&] { return stopping_ || failure_; })) return;
    }
    forget_passed_device_waits();
    failed = inquire(find_holdup());
  }
  end_waits();
}

void Watchdog::forget_passed_device_waits() {
  {
    const std::lock_guard lock(mutex_);
    std::move(new_device_waits_.begin(), new_device_waits_.end(),
              std::back_inserter(device_waits_));
    new_device_waits_.clear();
  }
  if (device_waits_.empty()) return;
  try {
    // A query on a thread with no device of its own would make a context on the first one.
    const c10::Device device = device_waits_.front().device;
    c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
    while (!device_waits_.empty() && device_waits_.front().passed.is_reached()) {
      device_waits_.pop_front();
      device_moved_ = Clock::now();
    }
  } catch (const std::exception&) {
    device_waits_.clear();  // A device that has failed tells the host at its next use.
  }
}

std::optional<Watchdog::Holdup> Watchdog::find_holdup() const {
  const Clock::time_point now = Clock::now();
  std::optional<Holdup> longest;
  // The host runs ahead of a device, so an old wait is no holdup while earlier ones keep passing.
  if (!device_waits_.empty()) {
    const DeviceWait& wait = device_waits_.front();
    if (now - std::max(wait.since, device_moved_) > patience_) {
      longest = {wait.label, now - wait.since, now - wait.since > device_deadline(timeout_)};
    }
  }
  const std::lock_guard lock(mutex_);
  for (const HostWait* wait : host_waits_) {
    const Clock::duration waited = now - wait->since_;
    if (waited <= (longest ? longest->waited : patience_)) continue;
    // The back end's own deadline, where it has one, comes first.
    longest = {wait->label_, waited, waited > timeout_ + patience_};
  }
  return longest;
}

bool Watchdog::inquire(const std::optional<Holdup>& holdup) {
  const std::lock_guard lock(board_mutex_);
  if (has_failed()) return true;
  try {
    if (!holdup) {
      board_.withdraw_wait();
    } else if (holdup->is_overdue) {
      set_failure(explain_deadline(*holdup));
    } else if (const auto verdict = find_verdict(holdup->label)) {
      set_failure(*verdict);
    }
  } catch (const CommError&) {  // NOLINT(bugprone-empty-catch)
    // The ranks do not need the store to go on. If they are stuck, the deadline will say so.
  }
  return has_failed();
}

void Watchdog::end_waits() {
  std::unique_lock lock(mutex_);
  for (const HostWait* wait : host_waits_) {
    for (const auto& work : wait->works_) try_to_abort(*work);
  }
  if (changed_.wait_for(lock, patience_, [&] { return stopping_ || failure_was_thrown_; })) return;
  const std::string diagnosis = failure_.value_or("");
  lock.unlock();
  report_hang(diagnosis);
  lock.lock();
  for (const HostWait* wait : host_waits_) {
    if (wait->backend_ != nullptr) try_to_abort(*wait->backend_);
  }
}

std::optional<std::string> Watchdog::find_verdict(const Label& label) {
  board_.post_wait(label);
  if (auto verdict = board_.verdict()) return verdict;
  const std::optional<std::string> divergence = board_.find_divergence(steps());
  if (!divergence) return std::nullopt;
  return board_.give_verdict(*divergence);
}

std::string Watchdog::explain_deadline(const Holdup& holdup) {
  const std::string wait =
      fmt::format("rank {} waited {:.0f} s in '{}'; ", rank_,
                  std::chrono::duration<double>(holdup.waited).count(), holdup.label);
  try {
    if (const auto verdict = find_verdict(holdup.label)) return *verdict;
    return board_.give_verdict(wait + board_.find_absent(holdup.label, period_));
  } catch (const CommError& error) {
    return fmt::format(
        "{}the ranks that never arrived are unknown, as {}. The link to the store's host may be "
        "cut, or that host lost.",
        wait, error.what());
  }
}

// Gloo closes all of a rank's connections at its deadline, a moment before that rank can say why.
std::string Watchdog::explain_loss(const Holdup& holdup, const std::string& cause) {
  const bool may_be_a_deadline = holdup.waited > patience_;
  try {
    for (int tries = may_be_a_deadline ? kPeriodsForAVerdict : 0; tries >= 0; --tries) {
      if (const auto verdict = find_verdict(holdup.label)) return *verdict;
      if (tries > 0) std::this_thread::sleep_for(period_);
    }
  } catch (const CommError&) {  // NOLINT(bugprone-empty-catch)
    // With the store gone too, the back end's own words are all there is.
  }
  return fmt::format("rank {} lost another rank in '{}': {}", rank_, holdup.label, cause);
}

void Watchdog::report_divergence() {
  const std::lock_guard lock(board_mutex_);
  const Clock::time_point give_up = Clock::now() + seconds(10);
  while (Clock::now() < give_up) {
    if (const auto verdict = find_verdict("end of backward")) set_failure(*verdict);
    throw_if_failed();
    std::this_thread::sleep_for(period_ / 10);
  }
  fail<CommError>("the ranks have diverged: they did not call the same units in the same order");
}

}  // namespace shardwright
