#include "model/layout.h"

#include <set>

#include "base/check.h"

namespace shardwright {
namespace {

struct Linear {
  std::string name;
  int64_t outputs;
};

class LayoutBuilder {
 public:
  LayoutBuilder(const DecoderConfig& config, const LoraConfig& lora, ModelLayout& layout)
      : config_(config), lora_(lora), layout_(layout) {}

  void add_model() {
    const std::vector<int64_t> table{config_.vocab_size, config_.hidden_size};
    layout_.modules = {{"", "Decoder"}, {"model.embed_tokens", "Embedding"}, {"lm_head", "Head"}};
    layout_.weights.push_back({kEmbeddingName, table, WeightKind::embedding});
    for (int64_t layer = 0; layer < config_.layers(); ++layer)
      add_layer(fmt::format("model.layers.{}", layer));
    add_norm("model.norm", config_.hidden_size);
    if (!config_.tied_head) layout_.weights.push_back({kHeadName, table, WeightKind::matrix});

    for (const std::string& target : lora_.targets) {
      if (matched_.contains(target)) continue;
      fail<InputError>(
          "the LoRA target '{}' matches no layer that can be adapted. Choose from {}, "
          "alone or after a path such as layers.0.self_attn.",
          target, fmt::join(linear_names_, ", "));
    }
  }

 private:
  void add_layer(const std::string& path) {
    const std::string attention = path + ".self_attn";
    const std::string mlp = path + ".mlp";
    layout_.modules.insert(layout_.modules.end(),
                           {{path, "DecoderLayer", true}, {attention, "Attention"}, {mlp, "MLP"}});
    const int64_t hidden = config_.hidden_size;
    const int64_t queries = config_.heads * config_.head_dim;
    const int64_t keys = config_.kv_heads * config_.head_dim;

    add_norm(path + ".input_layernorm", hidden);
    add_product(attention, hidden, {{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}},
                config_.qkv_bias);
    if (config_.qk_norm) add_norm(attention + ".q_norm", config_.head_dim);
    if (config_.qk_norm) add_norm(attention + ".k_norm", config_.head_dim);
    add_product(attention, queries, {{"o_proj", hidden}}, config_.output_bias);
    add_norm(path + ".post_attention_layernorm", hidden);
    add_product(mlp, hidden, {{"gate_proj", config_.mlp_size}, {"up_proj", config_.mlp_size}},
                config_.mlp_bias);
    add_product(mlp, config_.mlp_size, {{"down_proj", hidden}}, config_.mlp_bias);
  }

  void add_norm(const std::string& path, int64_t width) {
    layout_.weights.push_back({path + ".weight", {width}, WeightKind::norm});
  }

  void add_product(const std::string& parent, int64_t inputs, const std::vector<Linear>& linears,
                   bool bias) {
    std::vector<WeightInfo> weights;
    for (const auto& [name, outputs] : linears) {
      const std::string path = fmt::format("{}.{}", parent, name);
      linear_names_.insert(name);
      weights.push_back({path + ".weight", {outputs, inputs}, WeightKind::matrix});
      if (bias) weights.push_back({path + ".bias", {outputs}, WeightKind::bias});
      if (!is_adapted(path)) continue;
      weights.push_back({path + ".lora_A.weight", {lora_.rank, inputs}, WeightKind::lora_a});
      weights.push_back({path + ".lora_B.weight", {outputs, lora_.rank}, WeightKind::lora_b});
    }
    std::stable_sort(weights.begin(), weights.end(),
                     [](const auto& a, const auto& b) { return a.kind < b.kind; });
    layout_.weights.insert(layout_.weights.end(), weights.begin(), weights.end());
  }

  bool is_adapted(const std::string& path) {
    bool adapted = lora_.targets.empty();
    for (const std::string& target : lora_.targets) {
      if (path != target && !path.ends_with("." + target)) continue;
      matched_.insert(target);
      adapted = true;
    }
    return adapted && lora_.enabled();
  }

  const DecoderConfig& config_;
  const LoraConfig& lora_;
  ModelLayout& layout_;
  std::set<std::string> matched_;
  std::set<std::string> linear_names_;
};

}  // namespace

ModelLayout::ModelLayout(const DecoderConfig& config, const LoraConfig& lora) {
  LayoutBuilder(config, lora, *this).add_model();
}

}  // namespace shardwright
