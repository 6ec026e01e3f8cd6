#include "model/config.h"

#include <array>

#include "model/json_fields.h"

namespace shardwright {
namespace {

/// What differs between the families, with transformers' defaults for fields that a file omits.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  std::optional<int64_t> kv_heads;
  std::optional<int64_t> head_dim;
  int64_t max_positions;
};

constexpr std::array<Family, 4> kFamilies{{
    {"llama", "LlamaForCausalLM", {}, {}, 2048},
    {"mistral", "MistralForCausalLM", 8, {}, 131072},
    {"qwen2", "Qwen2ForCausalLM", 32, {}, 32768},
    {"qwen3", "Qwen3ForCausalLM", 32, 128, 32768},
}};
constexpr int64_t kDefaultWindow = 4096;
constexpr int64_t kDefaultFullLayers = 28;

const Family& family_of(const JsonFields& fields) {
  const auto type = fields.get<std::string>("model_type");
  for (const Family& family : kFamilies) {
    if (family.model_type != type) continue;
    for (const auto& name : fields.get("architectures", std::vector<std::string>())) {
      if (name.ends_with("ForCausalLM")) continue;
      fields.refuse("architectures",
                    fmt::format("only {} is implemented: use such a model", family.architecture));
    }
    return family;
  }
  fields.refuse("model_type",
                "the types implemented are llama (with SmolLM2), mistral, qwen2 and qwen3. "
                "Train other models from Python, with shardwright.fully_shard.");
}

void refuse_what_is_not_implemented(const JsonFields& fields) {
  const auto activation = fields.get<std::string>("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    fields.refuse("hidden_act", "only silu is implemented: use another model");
  }
  if (fields.get("attention_dropout", 0.0) != 0) {
    fields.refuse("attention_dropout", "it is not implemented: set it to 0");
  }
  if (fields.has("quantization_config")) {
    fields.refuse("quantization_config",
                  "quantized weights cannot be trained: use the original model");
  }
  if (!fields.get("is_causal", true)) {
    fields.refuse("is_causal", "only causal attention is implemented: use another model");
  }
  if (fields.has("per_layer_config") && !fields.raw()["per_layer_config"].empty()) {
    fields.refuse("per_layer_config", "it is not implemented: use another model");
  }
}

std::vector<int64_t> windows_of(const JsonFields& fields, std::string_view type) {
  const auto layers = fields.positive<int64_t>("num_hidden_layers");
  std::vector<int64_t> windows(layers);
  if (type == "llama") return windows;

  const bool is_mistral = type == "mistral";
  const bool is_null = fields.is_present("sliding_window") && !fields.has("sliding_window");
  const bool slides = !is_null && (is_mistral || fields.get("use_sliding_window", false));
  const int64_t window = slides ? fields.positive<int64_t>("sliding_window", kDefaultWindow) : 0;
  const int64_t first = is_mistral ? 0 : fields.get("max_window_layers", kDefaultFullLayers);
  for (int64_t layer = 0; layer < layers; ++layer) windows[layer] = layer >= first ? window : 0;
  if (!fields.has("layer_types")) return windows;

  const auto kinds = fields.get<std::vector<std::string>>("layer_types");
  if (std::ssize(kinds) != layers)
    fields.refuse("layer_types", "it needs one entry for each layer");
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool sliding = kinds[layer] == "sliding_attention";
    if (sliding ? !slides : kinds[layer] != "full_attention") {
      fields.refuse("layer_types",
                    "each must be full_attention or, with a window, sliding_attention");
    }
    windows[layer] = sliding ? window : 0;
  }
  return windows;
}

void read_heads(const JsonFields& fields, const Family& family, DecoderConfig& config) {
  const std::string kv_key = "num_key_value_heads";
  config.heads = fields.positive<int64_t>("num_attention_heads");
  config.kv_heads = fields.positive<int64_t>(
      kv_key, fields.is_present(kv_key) ? config.heads : family.kv_heads.value_or(config.heads));
  if (config.heads % config.kv_heads != 0)
    fields.refuse(kv_key, "it must divide num_attention_heads");
  config.head_dim = fields.positive<int64_t>(
      "head_dim", family.head_dim.value_or(config.hidden_size / config.heads));
  if (config.head_dim % 2 != 0) fields.refuse("head_dim", "a head's size must be even for RoPE");
}

int64_t padding_token_of(const JsonFields& fields, int64_t vocab_size) {
  if (!fields.has("pad_token_id")) return -1;
  const auto token = fields.get<int64_t>("pad_token_id");
  if (token >= vocab_size || token < -vocab_size) {
    fields.refuse("pad_token_id", "it must be below vocab_size: correct it, or set it to null");
  }
  return token < 0 ? token + vocab_size : token;
}

}  // namespace

DecoderConfig DecoderConfig::parse(const std::string& json, const std::string& file_name) {
  const JsonFields fields = JsonFields::parse(json, file_name);
  const Family& family = family_of(fields);
  const std::string_view type = family.model_type;
  refuse_what_is_not_implemented(fields);

  DecoderConfig config;
  config.vocab_size = fields.positive<int64_t>("vocab_size");
  config.hidden_size = fields.positive<int64_t>("hidden_size");
  config.mlp_size = fields.positive<int64_t>("intermediate_size");
  read_heads(fields, family, config);
  config.max_positions = fields.positive<int64_t>("max_position_embeddings", family.max_positions);
  config.windows = windows_of(fields, type);
  config.rotary = Rotary::from_config(fields, config.head_dim, config.max_positions);
  config.norm_eps = fields.get("rms_norm_eps", 1e-6);
  config.init_deviation = fields.get("initializer_range", 0.02);
  config.padding_token = padding_token_of(fields, config.vocab_size);
  config.tied_head = fields.get("tie_word_embeddings", false);
  config.output_bias = (type == "llama" || type == "qwen3") && fields.get("attention_bias", false);
  config.qkv_bias = config.output_bias || type == "qwen2";
  config.mlp_bias = type == "llama" && fields.get("mlp_bias", false);
  config.qk_norm = type == "qwen3";
  return config;
}

}  // namespace shardwright
