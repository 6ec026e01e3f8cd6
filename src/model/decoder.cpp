#include "model/decoder.h"

#include <ATen/ATen.h>

#include "base/check.h"

namespace shardwright {

Decoder::Decoder(DecoderConfig config, DecoderOptions options, Engine& engine)
    : config_(std::move(config)),
      options_(std::move(options)),
      layout_(config_, options_.lora),
      engine_(engine) {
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
  return {.unit = unit_at(path),
          .attention_unit = unit_at(attention),
          .mlp_unit = unit_at(mlp),
          .window = config_.windows[index],
          .attention_norm = weights.at(path + ".input_layernorm.weight"),
          .mlp_norm = weights.at(path + ".post_attention_layernorm.weight"),
          .query_norm = config_.qk_norm ? weights.at(attention + ".q_norm.weight") : at::Tensor(),
          .key_norm = config_.qk_norm ? weights.at(attention + ".k_norm.weight") : at::Tensor(),
          .qkv = {weights, attention, {"q_proj", "k_proj", "v_proj"}, options_.lora},
          .output = {weights, attention, {"o_proj"}, options_.lora},
          .gate_up = {weights, mlp, {"gate_proj", "up_proj"}, options_.lora},
          .down = {weights, mlp, {"down_proj"}, options_.lora}};
}

template <typename Forward>
auto Decoder::within(Unit* unit, const Forward& forward) {
  return unit != nullptr ? engine_.run(*unit, forward) : forward();
}

at::Tensor Decoder::attend(const Layer& layer, const at::Tensor& x, const Inputs& inputs) const {
  const Batch& batch = inputs.batch;
  std::vector<at::Tensor> qkv =
      layer.qkv(x, batch.dropout_keys)
          .unflatten(1, {-1, config_.head_dim})
          .split_with_sizes({config_.heads, config_.kv_heads, config_.kv_heads}, 1);
  if (config_.qk_norm) {
    qkv[0] = ops::add_rms_norm(qkv[0], {}, layer.query_norm, config_.norm_eps).normed;
    qkv[1] = ops::add_rms_norm(qkv[1], {}, layer.key_norm, config_.norm_eps).normed;
  }
  const at::Tensor mixed = batch.split.attention(
      ops::rope(qkv[0], inputs.rotary), ops::rope(qkv[1], inputs.rotary), qkv[2], layer.window);
  return layer.output(mixed.flatten(1), batch.dropout_keys);
}

Decoder::Stream Decoder::run_layer(const Layer& layer, const Stream& stream, const Inputs& inputs) {
  const at::Tensor& keys = inputs.batch.dropout_keys;
  const ops::Normed first =
      ops::add_rms_norm(stream[0], stream[1], layer.attention_norm, config_.norm_eps);
  const at::Tensor attended =
      within(layer.attention_unit, [&] { return attend(layer, first.normed, inputs); });
  const ops::Normed second =
      ops::add_rms_norm(attended, first.sum, layer.mlp_norm, config_.norm_eps);
  const at::Tensor fed = within(layer.mlp_unit, [&] {
    return layer.down(ops::swiglu(layer.gate_up(second.normed, keys)), keys);
  });
  return {fed, second.sum};
}

at::Tensor Decoder::run_body(const Batch& batch) {
  const Inputs inputs{batch, config_.rotary.table(batch.positions)};
  const at::Tensor embedded = within(unit_at("model.embed_tokens"), [&] {
    return at::embedding(parameters_.at(kEmbeddingName)->full(), batch.tokens,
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
                           config_.norm_eps)
      .normed;
}

at::Tensor Decoder::hidden_states(const Batch& batch) {
  return within(unit_at(""), [&] { return run_body(batch); });
}

ops::HeadLoss Decoder::loss(const Batch& batch, double scale) {
  const at::Tensor& head = parameters_.at(config_.tied_head ? kEmbeddingName : kHeadName)->full();
  ops::HeadLoss result;
  within(unit_at(""), [&] {
    // Tokens that predict no target never reach the head.
    const at::Tensor hidden = run_body(batch).index_select(0, batch.predictors);
    return within(unit_at("lm_head"), [&] {
      result = ops::head_loss(hidden, head, batch.labels, scale);
      return result.loss;
    });
  });
  return result;
}

}  // namespace shardwright
