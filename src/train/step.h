#pragma once

#include "shardwright/base/stream.h"
#include "shardwright/optim/adamw.h"
#include "train/batch.h"
#include "train/job.h"
#include "train/step_graph.h"
#include "train/update_trial.h"

namespace shardwright {

/// The figures of one step over the whole mesh, the same on every rank.
struct StepFigures {
  double loss = 0;
  double grad_norm = 0;
  int64_t correct = 0;
  int64_t targets = 0;
  int64_t tokens = 0;
};

/// A step that the device may still be working on.
class QueuedStep {
 public:
  /// `on_device` is fp64 (loss, correct, norm).
  QueuedStep(const at::Tensor& on_device, int64_t targets, int64_t tokens);

  /// Blocks until the device has done the step.
  StepFigures read() const;

 private:
  at::Tensor on_host_;
  Event copied_;
  int64_t targets_;
  int64_t tokens_;
};

/// Runs steps and evaluations. A step is the sum of token losses over the global batch, divided
/// once by the global count of targets, so that no mesh or micro-batch changes it.
class StepRunner {
 public:
  StepRunner(const Job& job, const DeviceMesh& mesh, Engine& engine, Decoder& decoder,
             AdamW& optimizer);

  /// Trains on the `count` samples from `position`, without waiting for the device. A step with no
  /// target changes nothing. `before_update` is called before any weight or moment changes.
  QueuedStep train(SampleOrder& order, int64_t position, int64_t count,
                   const std::function<void()>& before_update);
  /// For each step that had a target, in order.
  void note_time(double seconds, int64_t tokens);
  /// Over one epoch, each sample once. The gradient norm is 0. Nothing if `must_stop`, which all
  /// ranks ask before each pass, says so.
  std::optional<StepFigures> evaluate(SampleOrder& order, const std::function<bool()>& must_stop);

 private:
  Share take_share(SampleOrder& order, int64_t position, int64_t count, int64_t micro_batch) const;
  std::string obstacle_to_padding() const;
  at::Tensor update();
  void run_passes(const Passes& passes, const at::Tensor& totals);
  at::Tensor new_totals() const;
  void sum_over_mesh(const at::Tensor& totals) const;

  const Job& job_;
  DeviceMesh mesh_;
  Group data_peers_;  ///< on the host: one rank for each distinct share
  Engine& engine_;
  Decoder& decoder_;
  AdamW& optimizer_;
  BatchMaker batches_;
  std::optional<StepGraph> graph_;
  std::optional<UpdateTrial> trial_;
};

}  // namespace shardwright
