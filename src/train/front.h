#pragma once

#include <nlohmann/json.hpp>

#include <mutex>

#include "shardwright/base/file_system.h"

namespace shardwright {

/// How a rank ended. The numbers are the command's exit statuses.
enum class Outcome { done = 0, failed = 1, bad_input = 2, stopped = 75 };

/// A rank's line to the command that started it, through a private folder on its machine.
///
/// torchrun turns every failure into status 1 and kills its ranks soon after a signal. So ranks
/// append their news and their outcome to `events.jsonl`, and are asked to stop by a file `stop`.
class Front {
 public:
  explicit Front(const Path& folder);

  nlohmann::json read_job() const;
  /// Safe on any thread.
  void send(const std::string& kind, nlohmann::json event);
  /// By a signal to this rank or to the command.
  bool stop_is_requested() const;

 private:
  Path folder_;
  std::mutex mutex_;
  std::unique_ptr<WritableFile> events_;
};

}  // namespace shardwright
