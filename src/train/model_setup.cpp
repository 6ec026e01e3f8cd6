#include "train/model_setup.h"

#include <ATen/ATen.h>

#include "model/weights.h"

namespace shardwright {
namespace {

void fill_base(const ModelJob& job, const Decoder& decoder, uint64_t seed) {
  if (job.is_benchmark && !decoder.engine().groups().device.is_cpu())
    return initialize_base_on_device(decoder);
  if (job.weights.empty()) return initialize_weights(decoder, WeightSet::base, seed);
  load_weights(decoder, WeightSet::base, StoredWeights::of_model(job.weights, decoder.config()));
}

}  // namespace

nlohmann::json check_model(const ModelJob& job) {
  const DecoderConfig config = job.read_config();
  const ModelLayout layout(config, job.options.lora);
  job.options.wrap_policy.choose(layout.modules);
  check_options(config, job.options);
  if (!job.adapter.empty()) StoredWeights::of_adapter(job.adapter, layout);

  const auto* frequencies = config.rotary.frequencies.const_data_ptr<float>();
  nlohmann::json facts{
      {"vocab_size", config.vocab_size},
      {"hidden_size", config.hidden_size},
      {"max_positions", config.max_positions},
      {"rope_frequencies", std::vector(frequencies, frequencies + config.head_dim / 2)},
      {"rope_amplitude", config.rotary.amplitude},
      {"weight_files", nlohmann::json::array()}};
  if (config.rotary.longest_sequence) facts["longest_sequence"] = *config.rotary.longest_sequence;
  if (job.weights.empty()) return facts;

  const StoredWeights stored = StoredWeights::of_model(job.weights, config);
  stored.check_tied_head();
  facts["stored_dtype"] = safetensors_name(stored.dtype(kEmbeddingName));
  for (const Path& path : stored.paths()) facts["weight_files"].push_back(path.string());
  return facts;
}

void fill_frozen_weights(const ModelJob& job, const Decoder& decoder, uint64_t seed) {
  if (job.options.lora.enabled()) fill_base(job, decoder, seed);
}

void fill_trained_weights(const ModelJob& job, const Decoder& decoder, uint64_t seed) {
  if (!job.options.lora.enabled()) return fill_base(job, decoder, seed);
  if (job.adapter.empty()) return initialize_weights(decoder, WeightSet::adapter, seed);
  load_weights(decoder, WeightSet::adapter,
               StoredWeights::of_adapter(job.adapter, decoder.layout()));
}

std::vector<ParameterGroup> parameter_groups(const Engine& engine, const AdamWSettings& settings) {
  std::vector<ParameterGroup> groups(2, {{}, settings});
  groups[1].settings.weight_decay = 0;
  for (ShardedParameter* parameter : engine.parameters()) {
    if (parameter->requires_grad())
      groups[parameter->shape().size() > 1 ? 0 : 1].parameters.push_back(parameter);
  }
  return groups;
}

AdamWOptions optimizer_options(const Job& job) {
  return {.offload = job.model.offload_moments, .seed = job.data.settings.seed};
}

}  // namespace shardwright
