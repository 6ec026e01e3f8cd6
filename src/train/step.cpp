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
  if (job.cuda_graphs) {
    graph_.emplace(mesh.host_group(), batches_, mesh.device(), obstacle_to_padding(),
                   std::bind_front(&StepRunner::run_passes, this));
  } else if (job.model.options.tuned && !job.model.offload_moments && !mesh.device().is_cpu()) {
    trial_.emplace();
  }
}

std::string StepRunner::obstacle_to_padding() const {
  if (mesh_.size(kContextDim) > 1) return "--context-parallel divides each batch by its lengths";
  const DecoderOptions& options = job_.model.options;
  const at::TensorOptions heads = at::device(mesh_.device()).dtype(options.sharding.compute_dtype);
  if (ops::attends_by_offsets(decoder_.config().head_dim, heads, options.attention)) return "";
  return "that needs flash attention, and so bf16 on a GPU";
}

Share StepRunner::take_share(SampleOrder& order, int64_t position, int64_t count,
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

at::Tensor StepRunner::new_totals() const {
  return at::zeros({kTotalCount}, at::device(mesh_.device()).dtype(at::kDouble));
}

// In two stages, on communicators that exist already.
void StepRunner::sum_over_mesh(const at::Tensor& totals) const {
  engine_.groups().shards.all_reduce(totals, "sum the loss").wait();
  engine_.groups().replicas.all_reduce(totals, "sum the loss").wait();
}

void StepRunner::run_passes(const Passes& passes, const at::Tensor& totals) {
  const ShardOptions& sharding = job_.model.options.sharding;
  engine_.zero_grad();  // not after the update: a replay relies on the gradients still counting
  // A unit's gradient then takes memory only once backward has freed the activations above it.
  if (job_.frees_gradients) {
    for (Unit* unit : engine_.units()) unit->release_gradients();
  }
  decoder_.keep_fp8_casts(job_.keeps_fp8_casts);
  for (const Batch& batch : passes.batches) {
    const bool last = &batch == &passes.batches.back();
    engine_.set_backward_settings({.reduce_gradients = last || !job_.defers_reduction,
                                   .sync_replicas = last,
                                   .reshard_after_backward = last || sharding.reshard_after_forward,
                                   .wait_for_offload = last});
    const ops::HeadLoss result = decoder_.loss(batch, passes.scale);
    result.loss.backward();
    add_to(totals, result);
  }
  decoder_.keep_fp8_casts(false);
}

// Copies to and from the host surely overlap with forward. A graph would replay the gathers that
// a lazy update is part of, with their old arguments.
at::Tensor StepRunner::update() {
  at::Tensor norm;
  if (job_.model.offload_moments || (trial_ && trial_->overlaps())) {
    norm = optimizer_.step_lazily(job_.optimizer.clip);
    if (graph_ || mesh_.device().is_cpu()) optimizer_.finish_step(/*wait=*/false);
  } else {
    norm = optimizer_.step(job_.optimizer.clip);
  }
  return norm;
}

void StepRunner::note_time(double seconds, int64_t tokens) {
  if (trial_) trial_->note(seconds / static_cast<double>(tokens));
}

QueuedStep StepRunner::train(SampleOrder& order, int64_t position, int64_t count,
                             const std::function<void()>& before_update) {
  const Share share = take_share(order, position, count, job_.data.micro_batch);
  const at::Tensor totals = new_totals();
  if (share.targets == 0) return {totals, 0, share.tokens};

  graph_ ? graph_->run(share, totals) : run_passes(batches_.make_passes(share), totals);
  sum_over_mesh(totals);
  const Span updating(Activity::optimizer, "");
  before_update();
  totals[kNorm].copy_(update());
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
