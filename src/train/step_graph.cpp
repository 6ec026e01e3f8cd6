#include "train/step_graph.h"

#include <ATen/ATen.h>

#include "base/device_graph.h"
#include "shardwright/base/log.h"

namespace shardwright {
namespace {

/// After two steps the engine's forecast and its buffers no longer change.
constexpr int64_t kStepsBeforeRecording = 2;

std::vector<int64_t> shape_of(const Passes& passes) {
  std::vector<int64_t> shape{passes.targets, std::ssize(passes.batches)};
  for (const Batch& batch : passes.batches) {
    shape.insert(shape.end(), {batch.tokens.numel(), batch.labels.numel()});
  }
  shape.insert(shape.end(), passes.row_lengths.begin(), passes.row_lengths.end());
  return shape;
}

void copy_inputs(const Batch& from, const Batch& to) {
  for (const auto input : {&Batch::tokens, &Batch::positions, &Batch::predictors, &Batch::labels,
                           &Batch::dropout_keys}) {
    if ((to.*input).defined()) (to.*input).copy_(from.*input);
  }
}

}  // namespace

StepGraph::StepGraph(Group all_ranks, c10::Device device, Work work)
    : all_ranks_(std::move(all_ranks)),
      device_(device),
      stream_(Stream::ordinary(device)),
      work_(std::move(work)) {}

bool StepGraph::repeats_everywhere(const Passes& passes) {
  const std::vector<int64_t> before = std::exchange(shape_, shape_of(passes));
  const at::Tensor differs = at::full({1}, before != shape_, at::kLong);
  all_ranks_.bitwise_or(differs, "compare the step's shape");
  return differs.item<int64_t>() == 0;
}

void StepGraph::run(const Passes& passes, const at::Tensor& totals) {
  repeats_ = repeats_everywhere(passes) ? repeats_ + 1 : 0;
  const Stream caller = Stream::current(device_);
  stream_.wait(caller);
  {
    const auto on_own_stream = stream_.use();
    if (repeats_ >= kStepsBeforeRecording) {
      replay(passes, totals);
    } else {
      forget();
      work_(passes, totals);
    }
  }
  caller.wait(stream_);
}

void StepGraph::forget() {
  if (graph_) stream_.record().synchronize();  // its last replay may still be running
  graph_ = nullptr;
}

void StepGraph::replay(const Passes& passes, const at::Tensor& totals) {
  if (graph_) {
    for (size_t i = 0; i < passes.batches.size(); ++i)
      copy_inputs(passes.batches[i], recorded_.batches[i]);
  } else {
    recorded_ = passes;
    recorded_totals_ = at::empty_like(totals);
    graph_ = record_graph(device_, [this] { work_(recorded_, recorded_totals_); });
    if (!std::exchange(has_announced_, true))
      log_info("steps of this shape are replayed from here on");
  }
  graph_();
  totals.copy_(recorded_totals_);
}

}  // namespace shardwright
