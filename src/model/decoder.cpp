#include "model/decoder.h"

#include <ATen/ATen.h>

#include "base/check.h"

namespace shardwright {

void check_options(const DecoderConfig& config, const DecoderOptions& options) {
  if (!options.fp8) return;
  if (options.sharding.compute_dtype != at::kBFloat16) {
    fail<InputError>("FP8 products need bf16 as the compute dtype");
  }
  const std::map<std::string_view, int64_t> widths = {
      {"hidden_size", config.hidden_size},
      {"intermediate_size", config.mlp_size},
      {"num_attention_heads * head_dim", config.heads * config.head_dim},
      {"2 * num_key_value_heads * head_dim", 2 * config.kv_heads * config.head_dim}};
  for (const auto& [name, width] : widths) {
    if (width % ops::kFp8Multiple == 0) continue;
    fail<InputError>(
        "FP8 needs widths that are multiples of {}, but this model's {} is {}. Use --dtype bf16.",
        ops::kFp8Multiple, name, width);
  }
}

Decoder::Decoder(DecoderConfig config, DecoderOptions options, Engine& engine)
    : config_(std::move(config)),
      options_(std::move(options)),
      layout_(config_, options_.lora),
      engine_(engine) {
  check_options(config_, options_);
  if (options_.fp8) ops::check_fp8_device(engine.groups().device);
  config_.rotary.frequencies = config_.rotary.frequencies.to(engine.groups().device);
  add_units();
  WeightsByName weights;
  for (const auto& [name, parameter] : parameters_) weights[name] = parameter->full();
  for (int64_t index = 0; index < config_.layers(); ++index)
    layers_.push_back(make_layer(weights, index));
}

void Decoder::add_units() {
  const std::vector<std::string> paths = options_.wrap_policy.choose(layout_.modules);
  std::map<std::string, std::vector<ParameterSpec>> specs;
  for (const WeightInfo& weight : layout_.weights) {
    std::vector<std::string> names{weight.name};
    if (config_.tied_head && weight.name == kEmbeddingName) names.push_back(kHeadName);
    // A frozen weight needs no master.
    const bool trains = weight.is_adapter() || !options_.lora.enabled();
    const at::ScalarType dtype =
        trains ? options_.state_dtype : options_.sharding.compute_dtype.value_or(at::kFloat);
    specs[owning_unit(paths, names)].push_back({weight.name, weight.shape, dtype, trains});
  }
  for (const auto& [path, members] : specs) {
    units_[path] = &engine_.add_unit(path.empty() ? "root" : path, members, options_.sharding);
    for (ShardedParameter& parameter : units_[path]->parameters())
      parameters_[parameter.name()] = &parameter;
  }
  units_.at("")->set_reshard_after_forward(false);  // backward needs the root at once
}

Unit* Decoder::unit_at(const std::string& path) const {
  const auto found = units_.find(path);
  return found == units_.end() ? nullptr : found->second;
}

Decoder::Layer Decoder::make_layer(const WeightsByName& weights, int64_t index) const {
  const std::string path = fmt::format("model.layers.{}", index);
  const std::string attention = path + ".self_attn";
  const std::string mlp = path + ".mlp";
  const ProjectionOptions options{
      options_.lora, {options_.fp8, /*x_is_kept=*/is_selective(), options_.tuned}, is_selective()};
  ProjectionOptions after_attention = options;
  after_attention.linear.x_is_kept = true;  // by attention's own backward
  return {.unit = unit_at(path),
          .attention_unit = unit_at(attention),
          .mlp_unit = unit_at(mlp),
          .window = config_.windows[index],
          .attention_norm = weights.at(path + ".input_layernorm.weight"),
          .mlp_norm = weights.at(path + ".post_attention_layernorm.weight"),
          .query_norm = config_.qk_norm ? weights.at(attention + ".q_norm.weight") : at::Tensor(),
          .key_norm = config_.qk_norm ? weights.at(attention + ".k_norm.weight") : at::Tensor(),
          .qkv = {weights, attention, {"q_proj", "k_proj", "v_proj"}, options},
          .output = {weights, attention, {"o_proj"}, after_attention},
          .gate_up = {weights, mlp, {"gate_proj", "up_proj"}, options},
          .down = {weights, mlp, {"down_proj"}, options}};
}

template <typename Forward>
auto Decoder::within(Unit* unit, const Forward& forward) {
  return unit != nullptr ? engine_.run(*unit, forward) : forward();
}

// The norm's weight belongs to the layer's unit or the root, which enclose the product's unit.
ops::Recipe Decoder::recipe_of(const ops::Normed& normed, const at::Tensor& weight) const {
  return {normed.normed, {normed.sum, weight}, [eps = config_.norm_eps](at::TensorList in) {
            return ops::add_rms_norm(in[0], {}, in[1], eps).normed;
          }};
}

at::Tensor Decoder::project(const Projection& projection, const ops::Recipe& x, const Batch& batch,
                            at::Tensor* gated) const {
  const at::Tensor y = projection(x.made, batch.dropout_keys, gated);
  return is_selective() ? ops::remake_in_backward(y, x) : y;
}

at::Tensor Decoder::attend(const Layer& layer, const ops::Recipe& x, const Inputs& inputs) const {
  const Batch& batch = inputs.batch;
  const auto rotate = [this](at::TensorList in) {
    return ops::rotated_heads(in[0], config_.kv_heads, {in[1], in[2]},
                              {in[3], in[4], config_.norm_eps}, amax());
  };
  std::vector<at::Tensor> sources{project(layer.qkv, x, batch), inputs.rotary.cos,
                                  inputs.rotary.sin, layer.query_norm, layer.key_norm};
  const ops::Qkv heads = rotate(sources);
  at::Tensor mixed =
      batch.split.attention(heads.q, heads.k, heads.v, layer.window, options_.attention);
  // Without norms the rotated heads are kept in place of the projection, and remaking saves
  // nothing.
  if (is_selective() && config_.qk_norm) {
    const auto rotate_again = [rotate](at::TensorList in) { return rotate(in).q; };
    mixed = ops::remake_in_backward(mixed, {heads.q, std::move(sources), rotate_again});
  }
  return layer.output(mixed.flatten(1), batch.dropout_keys);
}

at::Tensor Decoder::feed(const Layer& layer, const ops::Recipe& x, const Batch& batch) const {
  at::Tensor gated;
  const at::Tensor gate_up = project(layer.gate_up, x, batch, &gated);
  const auto gate_again = [](at::TensorList in) { return ops::swiglu(in[0]); };
  return project(layer.down, {ops::swiglu(gate_up, amax(), gated), {gate_up}, gate_again}, batch);
}

Decoder::Stream Decoder::run_layer(const Layer& layer, const Stream& stream, const Inputs& inputs) {
  const ops::Normed first =
      ops::add_rms_norm(stream[0], stream[1], layer.attention_norm, config_.norm_eps, amax());
  const at::Tensor attended = within(layer.attention_unit, [&] {
    return attend(layer, recipe_of(first, layer.attention_norm), inputs);
  });
  const ops::Normed second =
      ops::add_rms_norm(attended, first.sum, layer.mlp_norm, config_.norm_eps, amax());
  const at::Tensor fed = within(
      layer.mlp_unit, [&] { return feed(layer, recipe_of(second, layer.mlp_norm), inputs.batch); });
  return {fed, second.sum};
}

at::Tensor Decoder::run_body(const Batch& batch) {
  const Inputs inputs{batch, config_.rotary.table(batch.positions)};
  const at::Tensor embedded = within(unit_at("model.embed_tokens"), [&] {
    return ops::embedding(parameters_.at(kEmbeddingName)->full(), batch.tokens,
                          config_.padding_token);
  });
  Stream stream{embedded, {}};
  for (const Layer& layer : layers_) {
    stream = within(layer.unit, [&]() -> Stream {
      if (options_.recompute != Recompute::full || !at::GradMode::is_enabled())
        return run_layer(layer, stream, inputs);
      // Added up, the stream is one tensor to keep and not two.
      const auto block = [this, &layer, inputs](const Stream& input) -> Stream {
        const Stream output = run_layer(layer, {input[0], {}}, inputs);
        return {output[0] + output[1]};
      };
      return {ops::recompute(block, {stream[0]})[0], {}};
    });
  }
  return ops::add_rms_norm(stream[0], stream[1], parameters_.at("model.norm.weight")->full(),
                           config_.norm_eps, amax())
      .normed;
}

at::Tensor Decoder::hidden_states(const Batch& batch) {
  return within(unit_at(""), [&] { return run_body(batch); });
}

void Decoder::keep_fp8_casts(bool on) {
  for (Layer& layer : layers_) {
    for (Projection* projection : {&layer.qkv, &layer.output, &layer.gate_up, &layer.down})
      projection->keep_fp8_casts(on);
  }
}

ops::HeadLoss Decoder::loss(const Batch& batch, double scale) {
  const at::Tensor& head = parameters_.at(config_.tied_head ? kEmbeddingName : kHeadName)->full();
  ops::HeadLoss result;
  within(unit_at(""), [&] {
    // Tokens that predict no target never reach the head.
    const at::Tensor hidden = run_body(batch).index_select(0, batch.predictors);
    return within(unit_at("lm_head"), [&] {
      result = ops::head_loss(
          hidden, head, batch.labels, scale,
          {.starts_backward = true, .tuned = options_.tuned, .weights = batch.weights});
      return result.loss;
    });
  });
  return result;
}

}  // namespace shardwright
