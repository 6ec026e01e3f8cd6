#include "train/plan/traffic.h"

namespace shardwright::plan {
namespace {

int64_t step_tokens(const Workload& work) {
  return work.sequences() * work.seq_len / work.context;
}

int64_t forward_runs(const Choice& choice) {
  return choice.recompute == Recompute::full ? 2 : 1;
}

/// See ops/context_attention.cpp.
int64_t context_bytes(const Workload& work, const Choice& choice) {
  const DecoderConfig& config = work.config;
  const int64_t members = work.team_size();
  const int64_t teams = work.context / members;
  const int64_t queries = step_tokens(work) * config.heads * config.head_dim;
  const int64_t keys = step_tokens(work) * config.kv_heads * config.head_dim;
  const int64_t runs = forward_runs(choice) + 1;

  const int64_t in_team = 2 * (queries + keys) * (members - 1) / members;
  // Dealt in zigzag, the first team has the first keys, which all want, and the last, which none
  // do. It reads all of theirs, and sends back their gradients in fp32.
  const int64_t of_others = 2 * keys * (teams - 1);
  return config.layers() *
         (runs * (in_team + of_others / 2) * work.compute_bytes() + of_others * kWide);
}

}  // namespace

Traffic traffic_of(const Workload& work, const Choice& choice) {
  const int64_t passes = work.passes(choice);
  int64_t gathered = 0;
  int64_t read_for_gathers = 0;
  int64_t trained = 0;
  int64_t gaps = 0;
  for (size_t index = 0; index < work.units.size(); ++index) {
    const UnitSize& unit = work.units[index];
    const int64_t times = work.gathers_twice(index, choice) ? 2 * passes
                          : choice.reshard                  ? passes
                                                            : 1;
    gathered += times * (unit.shard() * work.compute_bytes() + work.packing_bytes(unit));
    read_for_gathers += times * unit.shard() * work.compute_bytes();
    trained += unit.trained_shard;
    gaps += unit.packed_gaps;
  }
  const int64_t others = work.shard_ranks() - 1;
  const int64_t state = trained * work.state_bytes();
  const int64_t reductions = choice.defer ? 1 : passes;
  Traffic traffic{.gathers = others * gathered,
                  .reductions = reductions * others * (trained + gaps) * work.wire_bytes(choice),
                  .replicas = 2 * state * (work.replicas - 1) / work.replicas,
                  .context = context_bytes(work, choice)};

  const Offload offload = work.offload(choice);
  if (offload == Offload::optimizer) traffic.uploads = traffic.downloads = 2 * state;
  if (offload == Offload::all) {
    // The accumulator goes both ways in each reduction, but need not come up in the first. The
    // update reads four tensors and writes three and the cast, less the part that the host's cores
    // take.
    traffic.uploads = read_for_gathers + (reductions - 1 + 4) * state;
    traffic.downloads =
        (reductions + 3) * state + (work.keeps_cast(choice) ? trained * work.compute_bytes() : 0);
  }
  return traffic;
}

double operations_of(const Workload& work, const Choice& choice) {
  const DecoderConfig& config = work.config;
  const int64_t backward_products = work.options.lora.enabled() ? 1 : 2;
  int64_t for_a_token = 0;
  for (const Block& block : work.blocks) {
    if (block.kind == Block::Kind::embedding) continue;
    const int64_t runs = block.kind == Block::Kind::head ? 1 : forward_runs(choice);
    for (const Product& product : {block.first, block.second}) {
      for_a_token += 2 * product.inputs * product.outputs * (runs + backward_products);
    }
  }
  for (const int64_t window : config.windows) {
    const int64_t seen = window > 0 ? std::min(window, work.seq_len / 2) : work.seq_len / 2;
    for_a_token += 4 * config.heads * config.head_dim * seen * (forward_runs(choice) + 2);
  }
  return static_cast<double>(for_a_token) * static_cast<double>(step_tokens(work));
}

}  // namespace shardwright::plan
