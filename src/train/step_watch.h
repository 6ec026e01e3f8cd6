#pragma once

#include <nlohmann/json.hpp>

#include "base/timeline.h"
#include "shardwright/base/file_system.h"
#include "shardwright/comm/device_mesh.h"

namespace shardwright {

/// How long the ranks' compute stood still for communication in one step.
struct WaitFigures {
  double most_seconds = 0;
  double least_seconds = 0;
  int slowest_rank = 0;  ///< the one that waited least: the others waited for it
};

/// Times every step's waits, and traces a few steps. Every rank has one and makes the same calls.
class StepWatch {
 public:
  /// The steps from `first_step` to `last_step` are to come. With an empty `trace`, none is traced.
  StepWatch(const DeviceMesh& mesh, Path trace, int64_t first_step, int64_t last_step);

  void begin(int64_t step);
  /// Does not wait for the device.
  std::vector<Range> end();
  /// Waits until the device has done `step`, whose ranges end() gave.
  WaitFigures read(int64_t step, const std::vector<Range>& ranges);
  /// Writes the steps that are traced so far, unless that is done.
  void write_trace();

 private:
  bool traces(int64_t step) const { return step >= first_traced_ && step <= last_traced_; }

  DeviceMesh mesh_;
  Path trace_;
  int64_t first_traced_ = 0;
  int64_t last_traced_ = -1;
  std::optional<Timeline> timeline_;
  Span step_;
  Event origin_;
  nlohmann::json events_ = nlohmann::json::array();
};

/// All ranks of `group` call it, each with its own wait.
WaitFigures compare_waits(const Group& group, double seconds);

}  // namespace shardwright
