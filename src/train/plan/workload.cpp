#include "train/plan/workload.h"

#include <numeric>

#include "base/check.h"
#include "shard/buffer_pool.h"
#include "shard/sizes.h"
#include "shardwright/base/rows.h"

namespace shardwright::plan {
namespace {

class Cutter {
 public:
  explicit Cutter(Workload& work)
      : work_(work),
        layout_(work.config, work.options.lora),
        paths_(work.options.wrap_policy.choose(layout_.modules)) {}

  void cut() {
    unit_at("");
    for (const WeightInfo& weight : layout_.weights) add_to_unit(weight);
    within("", [&] {
      add_block("model.embed_tokens", Block::Kind::embedding);
      for (int64_t layer = 0; layer < work_.config.layers(); ++layer) {
        const std::string path = fmt::format("model.layers.{}", layer);
        within(path, [&] {
          add_block(path + ".self_attn", Block::Kind::attention);
          add_block(path + ".mlp", Block::Kind::mlp);
        });
      }
      add_block("lm_head", Block::Kind::head);
    });
    work_.units[last_called_].is_last_called = true;
  }

 private:
  bool trains(const WeightInfo& weight) const {
    return weight.is_adapter() || !work_.options.lora.enabled();
  }

  size_t unit_at(const std::string& path) {
    const auto [entry, is_new] = units_.try_emplace(path, work_.units.size());
    if (is_new) work_.units.push_back({path});
    return entry->second;
  }

  void add_to_unit(const WeightInfo& weight) {
    std::vector<std::string> names{weight.name};
    if (work_.config.tied_head && weight.name == kEmbeddingName) names.push_back(kHeadName);
    const size_t index = unit_at(owning_unit(paths_, names));
    UnitSize& unit = work_.units[index];
    const int64_t ranks = work_.shard_ranks();
    const int64_t full = c10::multiply_integers(weight.shape);
    const int64_t shard = ceil_div(row_count(weight.shape), ranks) * row_width(weight.shape);
    const bool packed =
        ranks > 1 && shard * work_.compute_bytes() < least_bytes_sent_alone(work_.on_gloo);

    work_.parameters += full;
    (trains(weight) ? unit.trained_shard : unit.frozen_shard) += shard;
    if (packed) unit.packed_shard += shard;
    if (!trains(weight)) return;
    work_.trained_parameters += full;
    const int64_t slot = ceil_div(shard, kSlotAlignment) * kSlotAlignment;
    unit.slots += slot;
    if (packed) unit.packed_slots += slot;
    if (packed) unit.packed_gaps += slot - shard;
    if (shard * ranks != full) unit.padded_trained_shard += shard;
  }

  template <typename Body>
  void within(const std::string& path, const Body& body) {
    const auto unit = units_.find(path);
    if (unit == units_.end()) return body();
    work_.forward.push_back({Stage::Kind::enter, unit->second});
    open_.push_back(unit->second);
    last_called_ = unit->second;
    body();
    open_.pop_back();
    work_.forward.push_back({Stage::Kind::leave, unit->second});
  }

  void add_to_product(const WeightInfo& weight, Product& product) const {
    if (trains(weight)) product.trained += c10::multiply_integers(weight.shape);
    if (weight.kind == WeightKind::lora_a) ++product.adapters;
    if (weight.is_adapter()) return;
    product.has_gaps |= product.outputs % work_.shard_ranks() != 0;
    product.outputs += weight.shape[0];
    product.inputs = weight.shape[1];
  }

  void add_block(const std::string& path, Block::Kind kind) {
    const bool is_tied = kind == Block::Kind::head && work_.config.tied_head;
    const std::string prefix = is_tied ? kEmbeddingName : path + ".";
    Block block{kind};
    for (const WeightInfo& weight : layout_.weights) {
      if (!weight.name.starts_with(prefix) || weight.shape.size() != 2) continue;
      const std::string_view name = std::string_view(weight.name).substr(prefix.size());
      const bool ends_block = name.starts_with("o_proj") || name.starts_with("down_proj");
      add_to_product(weight, ends_block ? block.second : block.first);
    }
    within(path, [&] {
      block.unit = open_.back();
      work_.forward.push_back({Stage::Kind::compute, work_.blocks.size()});
      work_.blocks.push_back(block);
    });
  }

  Workload& work_;
  ModelLayout layout_;
  std::vector<std::string> paths_;
  std::map<std::string, size_t> units_;
  std::vector<size_t> open_;
  size_t last_called_ = 0;
};

}  // namespace

Workload::Workload(Setup setup) : Setup(std::move(setup)) {
  Cutter(*this).cut();
}

int64_t Workload::team_size() const {
  return std::gcd(context, config.kv_heads);
}

int64_t Workload::sequences() const {
  return ceil_div(global_batch, ranks / context);
}

int64_t Workload::passes(const Choice& choice) const {
  return ceil_div(sequences(), choice.micro_batch);
}

int64_t Workload::tokens(const Choice& choice) const {
  return ceil_div(std::min(choice.micro_batch, sequences()) * seq_len, context);
}

bool Workload::gathers_twice(size_t unit, const Choice& choice) const {
  const UnitSize& size = units[unit];
  if (!choice.reshard || size.path.empty()) return false;
  if (size.path == "model.embed_tokens") return size.trained_shard > 0 && !size.is_last_called;
  // Inside a layer that is run again, forward has no backward to keep anything for.
  return (choice.recompute == Recompute::full && size.is_part_of_a_layer()) || !size.is_last_called;
}

bool Workload::keeps_cast(const Choice& choice) const {
  return compute_bytes() < state_bytes() &&
         (offload(choice) == Offload::all || (shard_ranks() == 1 && !choice.reshard));
}

int64_t Workload::layer_weights() const {
  int64_t count = 0;
  for (const Block& block : blocks) {
    if (block.kind != Block::Kind::attention && block.kind != Block::Kind::mlp) continue;
    for (const Product& product : {block.first, block.second})
      count += product.inputs * product.outputs;
  }
  return count;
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
  const Reduction reduction = options.sharding.reduction;
  return reduction == Reduction::automatic ? on_gloo : reduction == Reduction::exchange;
}

int64_t Workload::packing_bytes(const UnitSize& unit) const {
  const int64_t packed = unit.packed_shard * compute_bytes();
  return aligned_bytes(packed) - packed;
}

int64_t Workload::stored_bytes(const UnitSize& unit) const {
  return unit.frozen_shard * compute_bytes() + unit.trained_shard * state_bytes();
}

}  // namespace shardwright::plan
