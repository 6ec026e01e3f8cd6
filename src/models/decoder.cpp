#include "models/decoder.h"

#include <ATen/ATen.h>

#include "blocks/router_load.h"
#include "models/stored_weights.h"
#include "models/weights.h"
#include "parallel/context_heads.h"
#include "shardwright/checkpoint/reader.h"

namespace shardwright {
namespace {

std::vector<WeightInfo> carried_weights(const DecoderSource& source, const FileLayout& layout) {
  if (layout.carried.empty()) return {};
  std::vector<WeightInfo> weights;
  if (!source.folder.empty()) {
    weights = StoredWeights::unchecked(source.folder, layout).all();
  } else if (!source.checkpoint.empty()) {
    for (const checkpoint::TensorInfo& info : checkpoint::Reader(source.checkpoint).tensors())
      weights.push_back({.name = info.name, .shape = info.shape, .dtype = info.dtypes.front()});
  }
  std::erase_if(weights, [&](const WeightInfo& weight) { return !layout.is_carried(weight.name); });
  for (WeightInfo& weight : weights) weight.kind = WeightKind::carried;
  return weights;
}

}  // namespace

std::shared_ptr<Model> open_model(const Path& folder) {
  FileSystem& files = local_file_system();
  const std::string config = files.read_text(folder / "config.json");
  const auto model = std::make_shared<Decoder>(DecoderSource{config, folder});
  const ModelDescription description = model->describe({});
  const StoredWeights stored = StoredWeights::of_model(folder, description, FileLayout::of(config));
  stored.check_ties();
  model->files = {.name = std::filesystem::absolute(folder).string(),
                  .dtype = stored.dtype(description.weights.front().name)};
  for (const std::string& name : files.list(folder)) {
    const Path suffix = Path(name).extension();
    const bool is_asset =
        suffix == ".json" || suffix == ".txt" || suffix == ".model" || suffix == ".jinja";
    if (is_asset && !name.ends_with(".index.json"))
      model->files.assets[name] = files.read_text(folder / name);
  }
  return model;
}

Decoder::Decoder(DecoderSource source)
    : source_(std::move(source)),
      layout_(FileLayout::of(source_.config)),
      carried_(carried_weights(source_, layout_)) {
  const JsonFields config = JsonFields::parse(source_.config, "the model's config.json");
  if (source_.folder.empty() || bitsandbytes::format_of(config) == Quantization::none) return;
  for (const WeightInfo& weight : StoredWeights::unchecked(source_.folder, layout_).all()) {
    if (weight.quantization == Quantization::none) stored_dense_.insert(weight.name);
  }
}

// An adapter's export has no base, so nothing is carried for it.
ModelDescription Decoder::describe(const LoraConfig& lora) const {
  ModelDescription model = Architecture::parse(source_.config, lora).description;
  model.stored_vocab_size = source_.stored_vocab_size;
  for (WeightInfo& weight : model.weights) {
    if (stored_dense_.contains(weight.name)) weight.quantization = Quantization::none;
    weight.has_wide_scales = model.is_stored_quantized && weight.quantization != Quantization::none;
  }
  if (!lora.enabled()) model.weights.insert(model.weights.end(), carried_.begin(), carried_.end());
  return model;
}

std::vector<LazyTensor> Decoder::as_stored(std::vector<LazyTensor> weights) const {
  return layout_.as_stored(std::move(weights));
}

void Decoder::bind(const ShardedWeights& weights, const ModelOptions& options) {
  const c10::Device device = weights.engine().groups().device;
  if (options.fp8) ops::check_fp8_device(device);
  architecture_ = Architecture::parse(source_.config, options.lora);
  for (Rotary& rotary : architecture_.rotaries) rotary.move_to(device);
  weights_ = &weights;
  recomputes_layers_ = options.recompute == Recompute::full;
  if (options.offloads_activations && !device.is_cpu())
    stash_ = std::make_shared<ops::HostStash>(device);
  runtime_ = runtime_of(weights);
  runtime_.selective = options.recompute == Recompute::selective;
  runtime_.tiled_mlp = options.tiled_mlp;
  runtime_.fp8 = options.fp8;
  runtime_.tuned = options.tuned;
  runtime_.attention = options.attention;
}

void Decoder::fill(uint64_t seed) {
  if (!source_.folder.empty()) {
    return load_weights(*weights_, WeightSet::base,
                        StoredWeights::of_model(source_.folder, weights_->description(), layout_));
  }
  draw_weights(*weights_, WeightSet::base,
               {seed, architecture_.init_deviation, architecture_.embedding->padding(),
                source_.draws_on_device});
}

void Decoder::keep_casts(bool on) {
  runtime_.fp8_casts.reset();
  if (on) runtime_.fp8_casts.emplace();
}

Decoder::Hidden Decoder::run_layer(const std::vector<Residual>& layer, Hidden hidden,
                                   const Inputs& inputs) const {
  for (const Residual& part : layer) {
    const RmsNorm::Result x = part.norm->forward(hidden[0], hidden[1], inputs);
    hidden = {};
    const auto run = [&] { return part.block->forward(x.normed, inputs); };
    at::Tensor y = weights_->within(part.block->path(), run);
    if (part.after) y = part.after->forward(y, {}, inputs).normed.value;
    const double scale = architecture_.residual_scale;
    hidden = {scale == 1 ? y : y * scale, x.residual};
  }
  return hidden;
}

at::Tensor Decoder::run_body(const Inputs& inputs) const {
  const Embedding& embedding = *architecture_.embedding;
  Hidden hidden{weights_->within(embedding.path(),
                                 [&] { return embedding.forward(inputs.batch.tokens, inputs); }),
                {}};
  if (architecture_.embedding_scale != 1)  // as in transformers, the factor is rounded too
    hidden[0] =
        hidden[0] * at::scalar_tensor(architecture_.embedding_scale, hidden[0].scalar_type());
  for (size_t index = 0; index < architecture_.layers.size(); ++index) {
    const std::vector<Residual>& layer = architecture_.layers[index];
    hidden = weights_->within(architecture_.description.layers[index], [&]() -> Hidden {
      if (!recomputes_layers_ || !at::GradMode::is_enabled())
        return run_layer(layer, std::move(hidden), inputs);
      // Added up, the residual stream is one tensor to keep and not two.
      const auto whole = [this, &layer, inputs](const Hidden& input) -> Hidden {
        const Hidden output = run_layer(layer, {input[0], {}}, inputs);
        return {output[0] + output[1]};
      };
      return {ops::recompute(whole, {hidden[0]}, stash_.get())[0], {}};
    });
  }
  if (inputs.router_load) inputs.router_load->close(architecture_.description.expert_layers);
  return architecture_.norm->forward(hidden[0], hidden[1], inputs).normed.value;
}

Inputs Decoder::inputs_for(const Batch& batch) {
  const ModelDescription& model = architecture_.description;
  Inputs inputs{&runtime_, batch};
  for (const Rotary& rotary : architecture_.rotaries)
    inputs.rotaries.push_back(rotary.table(batch));
  if (model.is_recurrent) inputs.recurrence = std::make_shared<ops::HeadExchange>(*batch.split);
  if (model.experts > 0) inputs.router_load = std::make_shared<RouterLoad>(batch);
  return inputs;
}

at::Tensor Decoder::forward(const Batch& batch, const HeadFunction& use_head) {
  return weights_->within("", [&] {
    if (stash_ && at::GradMode::is_enabled()) stash_->clear();
    const Inputs inputs = inputs_for(batch);
    // Tokens that predict no target never reach the head.
    const at::Tensor hidden = run_body(inputs).index_select(0, batch.predictors);
    const LmHead& head = *architecture_.head;
    return weights_->within(head.path(),
                            [&] { return std::apply(use_head, head.forward(hidden, inputs)); });
  });
}

}  // namespace shardwright
