#include "comm/watchdog.h"

#include <sstream>

#include "base/check.h"

namespace shardwright {
namespace {

constexpr size_t kStepsKept = 4096;
constexpr auto kPatience = std::chrono::seconds(1);
constexpr auto kPollPeriod = std::chrono::milliseconds(500);
const std::string kVerdictKey = "verdict";

std::string status_key(int rank) {
  return fmt::format("status/{}", rank);
}

void try_to_abort(c10d::Work& work) {
  try {
    work.abort();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    // Gloo can abort only sends and receives. Other waits end when the first rank exits.
  }
}

}  // namespace

Watchdog::Watchdog(World world) : world_(std::move(world)) {
  // A connection of its own: a store's client serves one thread's request at a time.
  world_.store = world_.store->clone();
  thread_ = std::thread([this] { run(); });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_requested_.notify_one();
  thread_.join();
}

void Watchdog::record(const Label& step) {
  const std::lock_guard lock(mutex_);
  digest_ = digest_ * 0x100000001b3 + std::hash<Label>()(step);
  ++status_.step_count;
  status_.latest_steps.push_back(step);
  if (status_.latest_steps.size() > kStepsKept) status_.latest_steps.pop_front();
}

uint64_t Watchdog::digest() const {
  const std::lock_guard lock(mutex_);
  return digest_;
}

Watchdog::Status Watchdog::snapshot() const {
  const std::lock_guard lock(mutex_);
  Status status = status_;
  status.waiting = true;
  return status;
}

void Watchdog::watch(c10d::Work& work, const Label& label) {
  const Clock::time_point start = Clock::now();
  {
    const std::lock_guard lock(mutex_);
    awaited_ = &work;
    waiting_since_ = start;
  }
  std::optional<std::string> failure;
  try {
    if (!work.wait()) failure = "the wait was aborted";
  } catch (const std::exception& error) {
    failure = message_of(error);
  }
  {
    const std::lock_guard lock(mutex_);
    awaited_ = nullptr;
  }
  if (failure) throw CommError(explain(label, *failure, Clock::now() - start));
}

void Watchdog::run() {
  bool posted = false;
  std::unique_lock lock(mutex_);
  while (!stop_requested_.wait_for(lock, kPollPeriod, [&] { return stopping_; })) {
    const bool stuck = awaited_ != nullptr && Clock::now() - waiting_since_ > kPatience;
    lock.unlock();
    bool diverged = false;
    try {
      if (stuck) diverged = look_for_divergence(snapshot()).has_value();
      if (posted && !stuck) post({});
      posted = stuck;
    } catch (const std::exception&) {
      return;  // The store has gone with its host; the waits fail on their own.
    }
    lock.lock();
    if (diverged && awaited_ != nullptr) try_to_abort(*awaited_);
  }
}

void Watchdog::post(const Status& status) {
  world_.store->set(status_key(world_.rank),
                    fmt::format("{:d} {}\n{}", status.waiting, status.step_count,
                                fmt::join(status.latest_steps, "\n")));
}

std::optional<Watchdog::Status> Watchdog::posted_by(int rank) {
  if (!world_.store->check({status_key(rank)})) return std::nullopt;
  std::istringstream text(world_.store->get_to_str(status_key(rank)));
  Status status;
  text >> status.waiting >> status.step_count >> std::ws;
  for (Label step; std::getline(text, step);) status.latest_steps.push_back(step);
  return status;
}

std::optional<std::string> Watchdog::look_for_divergence(const Status& mine) {
  post(mine);
  if (world_.store->check({kVerdictKey})) return world_.store->get_to_str(kVerdictKey);
  const int neighbour = (world_.rank + 1) % world_.size;
  const std::optional<Status> theirs = posted_by(neighbour);
  if (!theirs) return std::nullopt;

  const auto first_kept = [](const Status& s) { return s.step_count - std::ssize(s.latest_steps); };
  for (int64_t step = std::max(first_kept(mine), first_kept(*theirs));
       step < std::min(mine.step_count, theirs->step_count); ++step) {
    const Label& here = mine.latest_steps[step - first_kept(mine)];
    const Label& there = theirs->latest_steps[step - first_kept(*theirs)];
    if (here == there) continue;
    std::string verdict = fmt::format(
        "the ranks have diverged: rank {} went on to '{}' where rank {} went on to '{}'. Every "
        "rank must call the same units in the same order; put modules that only some ranks call "
        "inside a unit that all call.",
        world_.rank, here, neighbour, there);
    world_.store->set(kVerdictKey, verdict);
    return verdict;
  }
  return std::nullopt;
}

void Watchdog::report_divergence() {
  const Clock::time_point give_up = Clock::now() + 10 * kPatience;
  while (Clock::now() < give_up) {
    if (const auto verdict = look_for_divergence(snapshot())) throw CommError(*verdict);
    std::this_thread::sleep_for(kPollPeriod / 10);
  }
  fail<CommError>("the ranks have diverged: they did not call the same units in the same order");
}

std::string Watchdog::explain(const Label& label, const std::string& cause,
                              Clock::duration waited) {
  try {
    if (const auto verdict = look_for_divergence(snapshot())) return *verdict;
    if (waited >= world_.timeout * 9 / 10) {
      std::vector<int> absent;
      for (int rank = 0; rank < world_.size; ++rank) {
        if (!posted_by(rank).value_or(Status{}).waiting) absent.push_back(rank);
      }
      return fmt::format("rank {} waited {:.0f} s in '{}'; ranks that never arrived: {}",
                         world_.rank, std::chrono::duration<double>(waited).count(), label, absent);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // With the store gone too, the back end's own words are all there is.
  }
  return fmt::format("rank {} lost another rank in '{}': {}", world_.rank, label, cause);
}

}  // namespace shardwright
