#include "train/step.h"

#include <ATen/ATen.h>

#include "base/timeline.h"

namespace shardwright {
namespace {

enum Total { kLoss, kCorrect, kNorm, kTotalCount };

void add_to(const at::Tensor& totals, const ops::HeadLoss& result) {
  totals[kLoss].add_(result.loss.detach());
  totals[kCorrect].add_(result.correct);
}

std::optional<uint64_t> dropout_seed_of(const Job& job) {
  if (job.model.options.lora.dropout == 0) return std::nullopt;
  return job.data.settings.seed;
}

}  // namespace

QueuedStep::QueuedStep(const at::Tensor& on_device, int64_t targets, int64_t tokens)
    : on_host_(
          at::empty(on_device.sizes(), at::dtype(at::kDouble).pinned_memory(!on_device.is_cpu()))),
      targets_(targets),
      tokens_(tokens) {
  on_host_.copy_(on_device, /*non_blocking=*/true);
  copied_ = Stream::current(on_device.device()).record();
}

StepFigures QueuedStep::read() const {
  copied_.synchronize();
  const auto* totals = on_host_.const_data_ptr<double>();
  return {totals[kLoss], totals[kNorm], static_cast<int64_t>(totals[kCorrect]), targets_, tokens_};
}

StepRunner::StepRunner(const Job& job, const DeviceMesh& mesh, Engine& engine, Decoder& decoder,
                       AdamW& optimizer)
    : job_(job),
      mesh_(mesh),
      data_peers_(mesh.host_group({kReplicaDim, kShardDim})),
      engine_(engine),
      decoder_(decoder),
      optimizer_(optimizer),
      batches_(mesh.group({kContextDim}), decoder.config(), mesh.device(), dropout_seed_of(job)) {
  if (!job.cuda_graphs) return;
  graph_.emplace(mesh.host_group(), mesh.device(), std::bind_front(&StepRunner::run_passes, this));
}

StepRunner::Share StepRunner::take_share(SampleOrder& order, int64_t position, int64_t count,
                                         int64_t micro_batch) const {
  Share share{.micro_batch = micro_batch,
              .passes = ceil_div(ceil_div(count, data_peers_.size()), micro_batch)};
  std::array<int64_t, 2> counts{};
  for (int64_t index = data_peers_.rank(); index < count; index += data_peers_.size()) {
    for (const Row& row : share.samples.emplace_back(order.at(position + index)).rows) {
      counts[0] += row.targets();
      counts[1] += row.size();
    }
  }
  data_peers_.sum(at::from_blob(counts.data(), {2}, at::kLong), "count the targets");
  share.targets = counts[0];
  share.tokens = counts[1];
  return share;
}

std::span<const Sample> StepRunner::Share::samples_of(int64_t pass) const {
  const int64_t first = std::min(std::ssize(samples), pass * micro_batch);
  return std::span(samples).subspan(first, std::min(micro_batch, std::ssize(samples) - first));
}

at::Tensor StepRunner::new_totals() const {
  return at::zeros({kTotalCount}, at::device(mesh_.device()).dtype(at::kDouble));
}

// In two stages, on communicators that exist already.
void StepRunner::sum_over_mesh(const at::Tensor& totals) const {
  engine_.groups().shards.all_reduce(totals, "sum the loss").wait();
  engine_.groups().replicas.all_reduce(totals, "sum the loss").wait();
}

Passes StepRunner::make_passes(const Share& share) const {
  Passes passes{.targets = share.targets};
  for (int64_t pass = 0; pass < share.passes; ++pass)
    passes.batches.push_back(batches_.make(share.samples_of(pass)));
  for (const Sample& sample : share.samples) {
    for (const Row& row : sample.rows) passes.row_lengths.push_back(row.size());
    passes.row_lengths.push_back(0);  // so that the sequences' ends are part of the shape
  }
  return passes;
}

void StepRunner::run_passes(const Passes& passes, const at::Tensor& totals) {
  engine_.zero_grad();  // not after the update: a replay relies on the gradients still counting
  totals.zero_();
  for (const Batch& batch : passes.batches) {
    const bool last = &batch == &passes.batches.back();
    engine_.set_backward_settings(
        {.sync_replicas = last,
         .reshard_after_backward = last || job_.model.options.sharding.reshard_after_forward});
    const ops::HeadLoss result = decoder_.loss(batch, 1 / static_cast<double>(passes.targets));
    result.loss.backward();
    add_to(totals, result);
  }
}

QueuedStep StepRunner::train(SampleOrder& order, int64_t position, int64_t count) {
  const Share share = take_share(order, position, count, job_.data.micro_batch);
  const at::Tensor totals = new_totals();
  if (share.targets == 0) return {totals, 0, share.tokens};

  const Passes passes = make_passes(share);
  graph_ ? graph_->run(passes, totals) : run_passes(passes, totals);
  sum_over_mesh(totals);
  const Span updating(Activity::optimizer, "");
  totals[kNorm].copy_(optimizer_.step(job_.optimizer.clip));
  return {totals, share.targets, share.tokens};
}

std::optional<StepFigures> StepRunner::evaluate(SampleOrder& order,
                                                const std::function<bool()>& must_stop) {
  const at::NoGradGuard no_grad;
  if (graph_) graph_->forget();
  const Share share = take_share(order, 0, order.samples_per_epoch(), job_.data.eval_micro_batch);
  const at::Tensor totals = new_totals();
  for (int64_t pass = 0; pass < share.passes; ++pass) {
    if (must_stop()) return std::nullopt;
    Batch batch = batches_.make(share.samples_of(pass));
    batch.dropout_keys.reset();
    add_to(totals, decoder_.loss(batch, 1 / static_cast<double>(share.targets)));
  }
  sum_over_mesh(totals);
  return QueuedStep(totals, share.targets, share.tokens).read();
}

}  // namespace shardwright
