#include "plan/workload.h"

#include <numeric>

#include "base/check.h"
#include "shard/buffer_pool.h"
#include "shard/reduction.h"
#include "shard/sizes.h"

namespace shardwright::plan {

Workload::Workload(Setup setup)
    : Setup(std::move(setup)), description(model->describe(options.lora)) {
  description.is_frozen = options.frozen;
  description.needs_whole_rows |= options.router_aux_loss != 0;
  if (options.frozen)  // they are the last, so no block's index moves
    std::erase_if(description.weights, [](const auto& w) { return w.kind == WeightKind::carried; });
  check_experts();
  const bool divides = expert_ranks() > 1;
  for (const auto& [path, weights] : cut_into_units(description, options.wrap_policy, divides)) {
    const bool is_divided = divides && !weights.empty() && weights.front()->experts > 0;
    UnitSize& unit =
        units.emplace_back(UnitSize{path, shard_ranks() / (is_divided ? expert_ranks() : 1)});
    for (const WeightInfo* weight : weights) add_to(unit, *weight);
  }
  place_blocks();
  for (const Cost& cost : costs(load({}), {})) fp8_weights += cost.fp8_weights;
}

void Workload::check_experts() const {
  const int64_t experts = description.experts;
  const bool has_loss = options.router_aux_loss != 0;
  if (experts == 0 && (expert_ranks() > 1 || has_loss)) {
    fail<InputError>("{} needs a native model with experts, and this is {}: leave it out",
                     has_loss ? "--router-aux-loss" : "--expert-parallel",
                     description.is_foreign ? "transformers' forward" : "a dense one");
  }
  if (std::gcd(experts, shard_ranks()) % expert_ranks() == 0) return;
  fail<InputError>(
      "--expert-parallel {} must divide both the {} experts and the {} rank(s) of a replica: give "
      "one of {}",
      expert_ranks(), experts, shard_ranks(), fmt::join(expert_rank_choices(), ", "));
}

std::vector<int> Workload::expert_rank_choices() const {
  std::vector<int> choices{1};
  for (int count = 2; count <= description.experts; ++count) {
    if (std::gcd(description.experts, shard_ranks()) % count == 0) choices.push_back(count);
  }
  return choices;
}

void Workload::add_to(UnitSize& unit, const WeightInfo& weight) {
  const int64_t shards = unit.ranks;
  const int64_t parts = shard_ranks() / shards;
  const int64_t full = c10::multiply_integers(weight.shape);
  int64_t shard = 0;
  for (const ParameterSpec& spec : parameters_of(weight, /*trains=*/false, options)) {
    const int64_t own = ceil_div(row_count(spec.shape) / parts, shards) * row_width(spec.shape);
    const bool is_packed = spec.dtype == at::kByte && weight.quantization != Quantization::none;
    shard += is_packed ? ceil_div(own, compute_bytes()) : own;
  }
  const bool packed = shards > 1 && shard * compute_bytes() < least_bytes_sent_alone(on_gloo);
  const bool trains = description.trains(weight);

  parameters += full;
  if (weight.kind == WeightKind::carried) {
    carried_bytes +=
        shard * static_cast<int64_t>(c10::elementSize(weight.dtype.value_or(at::kFloat)));
    return;
  }
  (trains ? unit.trained_shard : unit.frozen_shard) += shard;
  if (packed) unit.packed_shard += shard;
  if (!trains) return;
  trained_parameters += full;
  if (uses_muon && description.is_hidden_matrix(weight)) {
    const int64_t matrices = weight.shape.size() == 3 ? weight.shape[0] : weight.experts;
    muon_shard += shard;
    largest_muon_matrix = std::max(largest_muon_matrix, full / std::max<int64_t>(matrices, 1));
  }
  const int64_t slot = ceil_div(shard, kSlotAlignment) * kSlotAlignment;
  unit.slots += slot;
  if (packed) unit.packed_slots += slot;
  if (packed) unit.packed_gaps += slot - shard;
  if (shard * shard_ranks() != full) unit.padded_trained_shard += shard;
}

// Units are sorted by path, so an outer one comes before those inside it.
void Workload::place_blocks() {
  std::vector<size_t> open;
  const auto leave_until = [&](const auto& stays) {
    for (; !open.empty() && !stays(units[open.back()]); open.pop_back())
      forward.push_back({Stage::Kind::leave, open.back()});
  };
  size_t last_called = 0;
  const std::vector<std::string>& layers = description.layers;
  for (const auto& block : description.blocks) {
    const auto holds = [&](const std::string& path) { return is_within(block->path(), path); };
    leave_until([&](const UnitSize& unit) { return holds(unit.path); });
    for (size_t index = open.empty() ? 0 : open.back() + 1; index < units.size(); ++index) {
      if (!holds(units[index].path)) continue;
      forward.push_back({Stage::Kind::enter, last_called = open.emplace_back(index)});
    }
    forward.push_back({Stage::Kind::compute, places.size()});
    Place& place = places.emplace_back(Place{open.back()});
    UnitSize& unit = units[place.unit];
    unit.is_embedding = block->role() == Block::Role::embedding && unit.path == block->path();
    const auto layer = std::ranges::find_if(layers, holds);
    if (layer == layers.end()) continue;
    place.layer = layer - layers.begin();
    unit.is_inside_a_layer = unit.path.size() > layer->size();
  }
  leave_until([](const UnitSize& /*unit*/) { return false; });
  units[last_called].is_last_called = true;
  for (size_t index = 0; index + 1 < places.size(); ++index) {
    UnitSize& unit = units[places[index].unit];
    unit.ends_its_layer = unit.is_inside_a_layer && places[index + 1].layer != places[index].layer;
  }
}

int64_t Workload::sequences() const {
  return ceil_div(global_batch, ranks / context);
}

int64_t Workload::micro_batches(const Choice& choice) const {
  return ceil_div(sequences(), choice.micro_batch);
}

Load Workload::load(const Choice& choice) const {
  return {.tokens = ceil_div(std::min(choice.micro_batch, sequences()) * seq_len, context),
          .seq_len = seq_len,
          .hidden_size = description.hidden_size,
          .item = compute_bytes(),
          .state_item = state_bytes(),
          .shard_ranks = shard_ranks(),
          .context = context,
          .expert_ranks = expert_ranks(),
          .on_cpu = on_cpu,
          .selective = choice.recompute == Recompute::selective,
          .tiled_mlp = choice.tiled_mlp,
          .fp8 = options.fp8};
}

// A layer that is run again keeps only its input. In backward it runs twice, and holds all that its
// blocks up to the current one keep.
std::vector<Cost> Workload::costs(const Load& load, const Choice& choice) const {
  std::vector<Cost> all;
  int64_t in_layer = 0;
  for (size_t index = 0; index < places.size(); ++index) {
    Cost& cost = all.emplace_back(description.blocks[index]->cost(load));
    if (choice.recompute != Recompute::full || !places[index].layer) continue;
    const bool is_first = index == 0 || places[index - 1].layer != places[index].layer;
    in_layer = (is_first ? 0 : in_layer) + cost.kept;
    cost.passing += in_layer;
    // Offloaded, one layer's input is in use while another's travels.
    if (choice.offloads_activations) cost.passing += 2 * load.hidden_bytes();
    cost.kept = is_first && !choice.offloads_activations ? load.hidden_bytes() : 0;
    cost.backward_flop += cost.forward_flop;
    cost.backward_sent += cost.forward_sent;
    cost.sent_to_experts += cost.sent_to_experts / 2;
  }
  return all;
}

bool Workload::gathers_twice(size_t unit, const Choice& choice) const {
  const UnitSize& size = units[unit];
  if (!choice.reshard || size.path.empty() || !size.has_backward()) return false;
  // Inside a layer that is run again, forward has no backward to keep anything for.
  return (choice.recompute == Recompute::full && size.is_inside_a_layer) || !size.is_last_called;
}

bool Workload::keeps_cast(const Choice& choice) const {
  return compute_bytes() < state_bytes() &&
         (offload(choice) == Offload::all || (shard_ranks() == 1 && !choice.reshard));
}

ModelOptions Workload::options_for(const Choice& choice) const {
  ModelOptions chosen = options;
  chosen.recompute = choice.recompute;
  chosen.offloads_activations = choice.offloads_activations;
  chosen.tiled_mlp = choice.tiled_mlp;
  chosen.sharding.reshard_after_forward = choice.reshard;
  chosen.sharding.offload = choice.offload == Offload::all;
  chosen.sharding.keep_cast = keeps_cast(choice);
  chosen.sharding.gradient_scale = 1;  // losses are sums
  return chosen;
}

int64_t Workload::wire_bytes(const Choice& choice) const {
  if (exchanges_gradients()) return choice.defer ? state_bytes() : compute_bytes();
  return static_cast<int64_t>(
      c10::elementSize(options.sharding.reduce_dtype.value_or(options.state_dtype)));
}

int64_t Workload::compute_bytes() const {
  return static_cast<int64_t>(
      c10::elementSize(options.sharding.compute_dtype.value_or(at::kFloat)));
}

int64_t Workload::state_bytes() const {
  return static_cast<int64_t>(c10::elementSize(options.state_dtype));
}

bool Workload::exchanges_gradients() const {
  return resolve_reduction(options.sharding.reduction, SharpMode::off, on_gloo) ==
         Reduction::exchange;
}

int64_t Workload::packing_bytes(const UnitSize& unit) const {
  const int64_t packed = unit.packed_shard * compute_bytes();
  return aligned_bytes(packed) - packed;
}

int64_t Workload::stored_bytes(const UnitSize& unit) const {
  return unit.frozen_shard * compute_bytes() + unit.trained_shard * state_bytes();
}

}  // namespace shardwright::plan
