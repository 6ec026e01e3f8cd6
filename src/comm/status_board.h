#pragma once

#include <deque>
#include <optional>

#include "comm/bounded_store.h"
#include "shardwright/comm/group.h"
#include "shardwright/comm/world.h"

namespace shardwright {

/// The latest of the steps that all ranks must take alike.
struct StepHistory {
  int64_t count = 0;
  std::deque<Label> latest;
};

/// What ranks that are stuck tell each other through the store. Every call throws CommError, within
/// seconds, if the store cannot be reached. One thread at a time.
class StatusBoard {
 public:
  /// `world.store` is under a prefix of the board's own.
  explicit StatusBoard(const World& world);

  /// Says that this rank waits in `label`. It must say so again and again to count as alive.
  void post_wait(const Label& label);
  void withdraw_wait();
  /// Posts `mine`, and describes the first step in which the next rank's posted steps differ.
  std::optional<std::string> find_divergence(const StepHistory& mine);
  /// Names the ranks that are to blame for this rank's wait in `label`. A rank that is alive posts
  /// its wait at least once in `period`.
  std::string find_absent(const Label& label, std::chrono::milliseconds period);

  /// Why the job has failed, if any rank has said.
  std::optional<std::string> verdict();
  /// Returns the first verdict that any rank has given, so that all tell one story.
  std::string give_verdict(const std::string& verdict);

 private:
  std::vector<std::string> posted_waits();

  int rank_;
  int size_;
  BoundedStore store_;
  int64_t beat_ = 0;
  bool has_posted_wait_ = false;
  int64_t steps_posted_ = 0;
  /// This rank's and the next one's counts of steps at their last comparison.
  std::pair<int64_t, std::string> compared_;
};

}  // namespace shardwright
