#include "shard/gather_plan.h"

#include <ATen/ATen.h>

namespace shardwright {

GatherPlan::GatherPlan(Unit& unit, ShardContext& context)
    : context_(context),
      label_("gather " + unit.name()),
      point_to_point_(context.uses_point_to_point(unit.options())) {
  for (ShardedParameter& parameter : unit.parameters()) {
    const at::Tensor& shard = parameter.padded_shard();
    const at::Tensor& full = parameter.full();
    const bool is_whole = context.groups.shards.size() == 1 && shard.dtype() == full.dtype() &&
                          shard.device() == full.device();
    if (is_whole || full.numel() == 0) {
      whole_.push_back(&parameter);
      continue;
    }
    Place& place = places_.emplace_back(Place{&parameter, shard.numel() * full.element_size()});
    if (context.packs(unit.options(), place.bytes)) {
      place.packed_at = std::exchange(packed_bytes_, packed_bytes_ + aligned_bytes(place.bytes));
    }
  }
  Carver measure;
  carve(measure);
  buffer_bytes_ = measure.bytes();
}

void GatherPlan::carve(Carver& carver) {
  const int ranks = context_.groups.shards.size();
  for (Place& place : places_) place.rows = carver.take(ranks, place.bytes, at::kByte);
  packed_ = carver.take(ranks, packed_bytes_, at::kByte);
}

void GatherPlan::start() {
  if (state_ != State::sharded) return;
  const PlainTensorScope plain;
  context_.announce(label_);
  state_ = State::gathering;
  if (places_.empty()) return;
  buffer_ = context_.pool.take(buffer_bytes_);
  Carver carver(buffer_);
  carve(carver);
  work_.launch(
      context_.gather_stream, context_.compute_stream(), [&] { return post(); },
      [this] { unpack(); });
}

Pending GatherPlan::post() {
  const Group& group = context_.groups.shards;
  std::vector<at::Tensor> shards;
  std::vector<at::Tensor> own_rows;
  std::vector<at::Tensor> messages;
  for (const Place& place : places_) {
    const at::Tensor row = place.packed_at
                               ? packed_[group.rank()].narrow(0, *place.packed_at, place.bytes)
                               : place.rows[group.rank()];
    own_rows.push_back(row.view(place.parameter->full().scalar_type()));
    shards.push_back(place.parameter->padded_shard());
    if (!place.packed_at) messages.push_back(place.rows);
  }
  if (packed_bytes_ > 0) messages.push_back(packed_);
  at::_foreach_copy_(own_rows, shards, /*non_blocking=*/true);
  if (group.size() == 1) return {};

  if (!point_to_point_) {
    std::vector<at::Tensor> inputs;
    for (at::Tensor& rows : messages)
      inputs.push_back(std::exchange(rows, rows.view(-1))[group.rank()]);
    return group.all_gather(messages, inputs, label_);
  }
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (const at::Tensor& rows : messages) {
    for (int step = 1; step < group.size(); ++step) {
      const int peer = (group.rank() + step) % group.size();
      sends.push_back({peer, rows[group.rank()]});
      receives.push_back({peer, rows[peer]});
    }
  }
  return group.exchange(sends, receives, label_);
}

void GatherPlan::unpack() {
  for (const Place& place : places_) {
    if (place.packed_at) place.rows.copy_(packed_.narrow(1, *place.packed_at, place.bytes));
  }
}

void GatherPlan::wait() {
  start();
  if (state_ == State::gathered) return;
  const PlainTensorScope plain;
  work_.join(context_.compute_stream());
  for (const Place& place : places_) place.parameter->bind(place.rows.data_ptr());
  for (ShardedParameter* parameter : whole_) parameter->bind(parameter->padded_shard().data_ptr());
  state_ = State::gathered;
}

void GatherPlan::release() {
  if (state_ == State::sharded) return;
  const PlainTensorScope plain;
  work_.join(context_.compute_stream());
  for (const Place& place : places_) place.parameter->release();
  for (ShardedParameter* parameter : whole_) parameter->release();
  context_.pool.give_back(buffer_);
  state_ = State::sharded;
}

}  // namespace shardwright
