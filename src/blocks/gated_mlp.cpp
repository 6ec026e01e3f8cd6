#include "blocks/gated_mlp.h"

#include <ATen/ATen.h>

namespace shardwright {
namespace {

/// With more, attention would set the peak anyway, and bf16 gradients would be rounded more often.
constexpr int64_t kTiles = 8;

}  // namespace

GatedMlp::GatedMlp(Builder& builder, const std::string& path, const MlpConfig& config)
    : Sublayer(path),
      config_(config),
      gate_up_(builder, path, builder.description.hidden_size, projections(), config.bias),
      down_(builder, path, config.width, {{"down_proj", builder.description.hidden_size}},
            config.bias) {
  builder.description.has_dense_mlp = true;
}

std::vector<Linear::Output> GatedMlp::projections() const {
  const int64_t width = config_.width;
  if (config_.is_fused) return {{"gate_up_proj", 2 * width, {width, width}}};
  return {{"gate_proj", width}, {"up_proj", width}};
}

at::Tensor GatedMlp::forward(const ops::Remakable& x, const Inputs& inputs) const {
  if (!inputs.runtime->tiled_mlp) return run(x, inputs);
  const at::Tensor y = run_in_tiles(x.value, inputs);
  return x.make ? remade_once(y, x, inputs) : y;
}

at::Tensor GatedMlp::run(const ops::Remakable& x, const Inputs& inputs) const {
  const bool is_swiglu = config_.gating.activation == ops::Activation::silu;
  const auto gate = [is_swiglu, gating = config_.gating](at::TensorList in) {
    return is_swiglu ? ops::swiglu(in[0]) : ops::glu(in[0], gating);
  };
  at::Tensor gated;
  const at::Tensor gate_up = gate_up_.forward(x, inputs, is_swiglu ? &gated : nullptr);
  gated = is_swiglu ? ops::swiglu(gate_up, inputs.amax(), gated) : gate({gate_up});
  return down_.forward({gated, {gate_up}, gate}, inputs);
}

// Backward runs each tile again just before its turn, so one tile's activations exist at a time.
at::Tensor GatedMlp::run_in_tiles(const at::Tensor& x, const Inputs& inputs) const {
  const at::Tensor& keys = inputs.batch.dropout_keys;
  std::vector<at::Tensor> tiles = x.chunk(kTiles);
  for (int64_t first = 0; at::Tensor & tile : tiles) {
    Inputs own = inputs;
    if (keys.defined()) own.batch.dropout_keys = keys.narrow(0, first, tile.size(0));
    first += tile.size(0);
    const auto run_tile = [this, own = std::move(own)](const std::vector<at::Tensor>& in) {
      return std::vector{run({in[0]}, own)};
    };
    tile = ops::recompute(run_tile, {tile})[0];
  }
  return at::cat(tiles);
}

int64_t GatedMlp::input_bytes(const Load& load) const {
  if (load.tiled_mlp) return load.selective ? 0 : load.hidden_bytes();
  return gate_up_.kept(load) - gate_up_.kept_by_adapters(load);
}

Cost GatedMlp::cost(const Load& load) const {
  if (!load.tiled_mlp) return cost_of_run(load);
  Load tile = load;
  tile.tokens = ceil_div(load.tokens, kTiles);
  Cost cost = cost_of_run(tile);
  // The gradients of its input and output wait, and the former's tiles are joined at the end.
  cost.passing = 2 * load.hidden_bytes() + std::max(cost.kept + cost.passing, load.hidden_bytes());
  cost.kept = input_bytes(load);
  cost.backward_flop += cost.forward_flop;
  return cost;
}

Cost GatedMlp::cost_of_run(const Load& load) const {
  const int64_t inner = load.tokens * config_.width * load.item;
  const int64_t activated = down_.kept(load);
  // SwiGLU's backward has a gradient for its output and its input, but no longer the output.
  const int64_t backward = 3 * inner - std::min(activated, inner);
  Cost cost{.kept = gate_up_.kept(load) + 2 * inner + activated,
            .passing = 2 * load.hidden_bytes() +
                       std::max({backward, gate_up_.passing(load), down_.passing(load)})};
  gate_up_.add_to(cost);
  down_.add_to(cost);
  return cost;
}

}  // namespace shardwright
