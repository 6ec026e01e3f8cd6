#include "shard/gradient_bucket.h"

#include <ATen/ATen.h>

namespace shardwright {
namespace {

constexpr int64_t kSlotAlignment = 32;  // elements

GradientLayout lay_out(const std::vector<ShardedParameter*>& parameters,
                       const ShardOptions& options, const ShardContext& context) {
  GradientLayout layout;
  for (const ShardedParameter* parameter : parameters) {
    const int64_t size = parameter->padded_size();
    layout.slots.push_back(
        {.padded_size = size,
         .full_size = parameter->is_on_every_rank() ? context.groups.shards.size()
                                                    : parameter->full().numel(),
         .packed = context.packs(options, size * parameter->full().element_size())});
  }
  for (const bool packed : {true, false}) {
    for (GradientSlot& slot : layout.slots) {
      if (slot.packed != packed) continue;
      slot.offset = layout.size;
      layout.size += ceil_div(slot.padded_size, kSlotAlignment) * kSlotAlignment;
    }
    if (packed) layout.packed_size = layout.size;
  }
  return layout;
}

}  // namespace

GradientBucket::GradientBucket(Unit& unit, std::vector<ShardedParameter*> parameters,
                               ShardContext& context)
    : unit_(unit),
      context_(context),
      parameters_(std::move(parameters)),
      layout_(lay_out(parameters_, unit.options(), context)),
      dtype_(parameters_.front()->shard().scalar_type()),
      deferred_(size()),
      seen_(size()) {}

void GradientBucket::allocate_accumulator() {
  accumulator_ = at::empty({layout_.size}, context_.shard_memory(unit_.options(), dtype_));
  for (size_t i = 0; i < size(); ++i) {
    const int64_t start = layout_.slots[i].offset * accumulator_.element_size();
    parameters_[i]->gradient_ =
        window(accumulator_, start, parameters_[i]->shard().sizes(), dtype_);
  }
}

void GradientBucket::release_accumulator() {
  finish_reduction();
  replicas_.wait();
  accumulator_.reset();
  for (ShardedParameter* parameter : parameters_) {
    parameter->gradient_.reset();
    parameter->clear_gradient();
  }
  summed_over_replicas_ = true;
}

at::Tensor GradientBucket::take_gradient(size_t index) {
  at::Tensor gradient = std::exchange(parameters_[index]->full().mutable_grad(), {});
  at::Tensor earlier = std::exchange(deferred_[index], {});
  if (!gradient.defined()) return earlier;
  gradient = (gradient.is_sparse() ? gradient.to_dense() : gradient).contiguous();
  gradient = elements(gradient.resolve_conj().resolve_neg(), 0, gradient.numel());
  // Each rank owns one element of the copies.
  if (parameters_[index]->is_on_every_rank())
    gradient = gradient.repeat(layout_.slots[index].full_size);
  return earlier.defined() ? earlier.add_(gradient) : gradient;
}

void GradientBucket::defer() {
  const PlainTensorScope plain;
  for (size_t i = 0; i < size(); ++i) {
    const at::Tensor gradient = take_gradient(i);
    if (gradient.defined()) deferred_[i] = gradient.to(dtype_);
  }
  has_deferred_ = true;
}

std::unique_ptr<ReducePlan> GradientBucket::plan(std::vector<at::Tensor> gradients) const {
  const Group& group = context_.groups.shards;
  const ShardOptions& options = unit_.options();
  const bool exchange = options.reduction == Reduction::automatic
                            ? group.is_gloo()
                            : options.reduction == Reduction::exchange;
  if (exchange || group.size() == 1) return plan_exchange(group, layout_, std::move(gradients));
  return plan_sum(group, layout_, std::move(gradients), options.reduce_dtype.value_or(dtype_));
}

void GradientBucket::start_reduction() {
  finish_reduction();
  const PlainTensorScope plain;
  const Label label = "reduce " + unit_.name();
  context_.announce(label);
  if (!accumulator_.defined()) allocate_accumulator();

  at::TensorOptions wire = parameters_.front()->full().options();
  if (std::exchange(has_deferred_, false)) wire = wire.dtype(dtype_);
  std::vector<at::Tensor> gradients;
  for (size_t i = 0; i < size(); ++i) {
    at::Tensor gradient = take_gradient(i);
    if (gradient.defined()) seen_[i] = true;
    if (!gradient.defined()) gradient = at::zeros({layout_.slots[i].full_size}, wire);
    gradients.push_back(gradient.dtype() == wire.dtype() ? gradient : gradient.to(wire.dtype()));
  }
  plan_ = plan(std::move(gradients));

  const auto carve = [&](Carver carver) {
    plan_->carve(carver);
    if (accumulator_.device() != context_.groups.device) {
      device_total_ = carver.take(1, layout_.size, dtype_);
    }
    return carver.bytes();
  };
  buffer_ = context_.pool.take(carve(Carver()));
  carve(Carver(buffer_));

  const bool overwrite = prepare_accumulator();
  work_.launch(
      context_.reduce_stream, context_.compute_stream(), [&] { return plan_->post(label); },
      [this, overwrite] { accumulate(overwrite); });
}

/// Returns whether the accumulator's contents are to be replaced, which spares a pass to zero it.
bool GradientBucket::prepare_accumulator() {
  replicas_.wait();
  const bool first = !std::exchange(reduced_in_this_backward_, true);
  // What every replica holds already must enter the next sum over replicas only once.
  if (summed_over_replicas_ && context_.groups.replicas.rank() != 0) return true;
  if (!first) return false;
  const auto has_gradient = [](const ShardedParameter* p) { return p->has_gradient_; };
  if (std::none_of(parameters_.begin(), parameters_.end(), has_gradient)) return true;
  for (ShardedParameter* parameter : parameters_) {
    if (!parameter->has_gradient_) parameter->gradient_.zero_();
  }
  return false;
}

void GradientBucket::accumulate(bool overwrite) {
  const ShardGroups& groups = context_.groups;
  const double mean = 1.0 / (groups.shards.size() * groups.replicas.size());
  const bool offloaded = device_total_.defined();
  const at::Tensor total = offloaded ? device_total_[0] : accumulator_;

  if (offloaded && !overwrite) total.copy_(accumulator_, /*non_blocking=*/true);
  plan_->add_to(total, unit_.options().gradient_scale.value_or(mean), overwrite);
  summed_over_replicas_ = false;
  start_replicas(total);
  if (!offloaded) return;
  replicas_.wait();
  accumulator_.copy_(total, /*non_blocking=*/true);
}

void GradientBucket::start_replicas(const at::Tensor& total) {
  if (!unit_.backward_settings().sync_replicas) return;
  replicas_ = context_.groups.replicas.all_reduce(total, "sum over replicas " + unit_.name());
  summed_over_replicas_ = true;
}

void GradientBucket::finish_reduction() {
  if (!plan_) return;
  const PlainTensorScope plain;
  work_.join(context_.compute_stream());
  plan_.reset();
  context_.pool.give_back(buffer_);
}

void GradientBucket::finish_replicas() {
  replicas_.wait();
  const BackwardSettings& settings = unit_.backward_settings();
  if (summed_over_replicas_ || !settings.sync_replicas || !settings.reduce_gradients) return;
  // An earlier backward reduced this unit, and the last one did not call it.
  const PlainTensorScope plain;
  const at::Tensor total = accumulator_.to(context_.groups.device);
  start_replicas(total);
  replicas_.wait();
  accumulator_.copy_(total);
}

bool GradientBucket::has_unreduced() const {
  return has_deferred_ || std::any_of(parameters_.begin(), parameters_.end(),
                                      [](const auto* p) { return p->full().grad().defined(); });
}

bool GradientBucket::has_local_gradient(size_t index) const {
  if (seen_[index]) return true;
  return unit_.backward_settings().reduce_gradients &&
         (deferred_[index].defined() || parameters_[index]->full().grad().defined());
}

void GradientBucket::settle(const uint8_t* had_gradient) {
  for (size_t i = 0; i < size(); ++i) parameters_[i]->has_gradient_ |= had_gradient[i] != 0;
  seen_.assign(size(), false);
  reduced_in_this_backward_ = false;
}

void GradientBucket::drop_unreduced() {
  for (ShardedParameter* parameter : parameters_) parameter->full().mutable_grad().reset();
  deferred_.assign(size(), {});
  seen_.assign(size(), false);
  has_deferred_ = reduced_in_this_backward_ = false;
}

}  // namespace shardwright
