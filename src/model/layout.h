#pragma once

#include "model/config.h"
#include "shardwright/shard/wrap_policy.h"

namespace shardwright {

inline const std::string kEmbeddingName = "model.embed_tokens.weight";
inline const std::string kHeadName = "lm_head.weight";

enum class WeightKind { embedding, matrix, bias, norm, lora_a, lora_b };

struct WeightInfo {
  std::string name;
  std::vector<int64_t> shape;
  WeightKind kind;

  bool is_adapter() const { return kind == WeightKind::lora_a || kind == WeightKind::lora_b; }
};

/// A decoder's modules and weights, under their Hugging Face names. A tied head has no weight of
/// its own. Weights that one product uses are neighbours, so that they are gathered end to end.
struct ModelLayout {
  /// Throws InputError if a LoRA target matches nothing.
  explicit ModelLayout(const DecoderConfig& config, const LoraConfig& lora = {});

  std::vector<ModuleInfo> modules;
  std::vector<WeightInfo> weights;
};

}  // namespace shardwright
