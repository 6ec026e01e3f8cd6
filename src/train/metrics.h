#pragma once

#include "train/front.h"
#include "train/step.h"

namespace shardwright {

/// One line of metrics.jsonl.
struct StepRecord {
  int64_t step = 0;
  StepFigures figures;
  std::vector<double> rates;
  double step_seconds = 0;
  double elapsed_seconds = 0;
  int64_t peak_memory_bytes = 0;
  std::optional<StepFigures> evaluation;

  nlohmann::json to_json() const;
};

/// A run's metrics.jsonl, in which each step stands once.
class MetricsFile {
 public:
  /// Drops the lines of the steps after `last_step`, which are about to run again.
  MetricsFile(const Path& path, int64_t last_step);

  void append(const nlohmann::json& record);
  void sync() { file_->sync(); }

 private:
  std::unique_ptr<WritableFile> file_;
};

}  // namespace shardwright
