#pragma once

#include "train/job.h"

namespace shardwright {

/// Throws InputError, naming each setting in `present` that differs from `earlier` and that `job`
/// does not allow to, with the flag that allows it. `source` is where `earlier` was found.
void check_same_run(const nlohmann::json& earlier, const nlohmann::json& present, const RunJob& job,
                    const Path& source);

/// A run's folder, held by one job at a time. Only rank 0 has one.
class RunFolder {
 public:
  /// Creates the folder, or takes over that of the same run. Throws InputError, and changes
  /// nothing, if it holds anything else or another job has it. The kernel holds the lock, so a job
  /// that is killed leaves none behind.
  explicit RunFolder(const RunJob& job);

  /// Records the job's settings, once nothing can refuse it any more.
  void record_settings();

  bool has_final() const;
  /// Keeps the export of a run that is about to go on, as final-step-N.
  void set_final_aside(int64_t step) const;
  /// An empty folder in which to write the export, which commit_final() turns into final/.
  Path begin_final() const;
  void commit_final(const checkpoint::Assets& assets) const;

 private:
  const RunJob& job_;
  nlohmann::json start_{
      {"resume-from", nullptr}, {"weights-only", false}, {"skip-samples", nullptr}};
  std::unique_ptr<FILE, int (*)(FILE*)> lock_{nullptr, std::fclose};
};

}  // namespace shardwright
