#pragma once

#include "train/run_store.h"
#include "train/step.h"

namespace shardwright {

/// One rank's part in a training run, from its start or its newest checkpoint.
class Trainer {
 public:
  Trainer(Job job, const World& world, Front& front);

  /// Trains until the run is finished or must stop. In either case its last step is saved.
  Outcome run();

 private:
  /// What any one rank has noticed by the end of a step. All ranks act on it together.
  struct Agreed {
    int64_t peak_memory_bytes;
    bool stop;
    bool save_is_due;
    bool save_failed;
  };

  /// A step whose figures have not been read from the device yet.
  struct Unreported {
    StepRecord record;
    QueuedStep queued;
    Event started;
    Event ended;
    std::vector<Range> ranges;
  };

  void restore();
  void announce_plan();
  Agreed agree() const;
  int64_t last_step() const;
  bool stops_here() const { return progress_.step >= last_step(); }
  bool evaluation_is_due() const;
  std::optional<StepFigures> try_to_evaluate();
  void catch_up_on_evaluation();
  Agreed take_step();
  void report_latest(bool evaluate);
  void count_bad_steps(const StepRecord& record);
  void save();

  Front& front_;
  DeviceMesh mesh_;
  Job job_;
  Engine engine_;
  Decoder decoder_;
  AdamW optimizer_;
  SampleOrder samples_;
  std::optional<SampleOrder> eval_samples_;
  Schedule schedule_;
  StepRunner runner_;
  std::optional<RunStore> store_;

  Progress progress_;
  std::unique_ptr<StepWatch> watch_;
  std::optional<Unreported> unreported_;
  bool owes_evaluation_ = false;
  int64_t bad_steps_ = 0;
  double started_;
  double last_saved_;
  double elapsed_origin_ = 0;
};

}  // namespace shardwright
