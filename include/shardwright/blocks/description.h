#pragma once

#include <c10/core/ScalarType.h>

#include <map>
#include <memory>
#include <optional>

#include "shardwright/blocks/lora.h"
#include "shardwright/shard/wrap_policy.h"

namespace shardwright {

class Block;

enum class WeightKind {
  embedding,
  matrix,
  bias,    ///< or any vector that starts as zeros
  norm,    ///< or any that starts as ones
  buffer,  ///< stored with the weights, and never trained
  lora_a,
  lora_b,
  log_decay,  ///< the delta rule's rates
  /// Of a part that the text model does not use, such as a vision tower. It waits on the host, for
  /// checkpoints and exports.
  carried,
  lora_embedding_b,  ///< the embedding's adapter starts with this at random, and its A as zeros
  lora_magnitude,    ///< DoRA's
  token_rows,        ///< they take the place of some rows of the embedding or the head
};

struct WeightInfo {
  std::string name;  ///< as in transformers, and for an adapter as in PEFT without its prefix
  std::vector<int64_t> shape;
  WeightKind kind = WeightKind::matrix;
  std::vector<std::string> tied_names;
  /// If set, it is held and computed with in this dtype, whatever the model's.
  std::optional<at::ScalarType> dtype;
  bool is_transposed = false;  ///< a linear layer's, as [inputs, outputs]
  /// If above 0 it is a stack: that many experts' equal runs of rows, end to end.
  int64_t experts = 0;
  /// If it is several projections in one, their rows; of one expert, in a stack.
  /// They repeat, if they are fewer than all.
  std::vector<int64_t> parts;

  /// For an adapter's weight, the base's weight that it changes. With a kind that a base's weight
  /// has, it is a trained copy of that.
  std::string base;
  std::vector<int64_t> tokens;  ///< of token_rows
  double scale = 0;             ///< of an adapter's B

  /// If set, it is held as two parameters: its codes under its own name, and their scales.
  Quantization quantization = Quantization::none;
  /// The scales are fp32, since its files hold it quantized. Otherwise it is rounded to the compute
  /// dtype first, in which the scales are then exact.
  bool has_wide_scales = false;

  bool is_adapter() const {
    return !base.empty() || kind == WeightKind::lora_a || kind == WeightKind::lora_b;
  }
  bool is_copy() const { return name.ends_with(kCopySuffix); }
  std::string scales_name() const { return name + ".absmax"; }

  /// Ends the name of a trained copy, after that of the weight which it stands for.
  static constexpr std::string_view kCopySuffix = ".copy";
};

/// All that sharding, loading, LoRA, exports and the memory plan know of a model.
struct ModelDescription {
  bool trains(const WeightInfo& weight) const {
    if (is_frozen || weight.kind == WeightKind::carried) return false;
    return weight.kind != WeightKind::buffer && (!lora.enabled() || weight.is_adapter());
  }

  bool is_table(const WeightInfo& weight) const {
    return weight.name == embedding_name || weight.name == head_name;
  }
  /// Whether it is a matrix inside a layer, or a stack of them: what Muon is for.
  bool is_hidden_matrix(const WeightInfo& weight) const;

  LoraConfig lora;  ///< with its targets spelled out
  /// Those of the targets that PEFT knows as parameters and not as modules, by its names for them.
  std::map<std::string, std::string> lora_parameters;
  /// Its patterns and trained modules that name nothing. They do no harm.
  std::vector<std::string> lora_unmatched;
  std::vector<ModuleInfo> modules;
  /// The paths of the modules that are units by default, and that are recomputed as a whole.
  std::vector<std::string> layers;
  /// Those that one GEMM uses are neighbours, so that they are gathered end to end.
  std::vector<WeightInfo> weights;
  std::vector<std::shared_ptr<const Block>> blocks;  ///< in the order of forward

  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t max_positions = 0;
  std::optional<int64_t> longest_row;  ///< if a longer one cannot be computed
  bool has_tied_head = false;
  /// Of the embedding's weight, and of the head's, which if it is tied is no weight of its own.
  std::string embedding_name;
  std::string head_name;
  bool is_frozen = false;
  bool is_stored_quantized = false;
  /// If tokens have been added, the rows that the tables have in the files. Otherwise 0.
  int64_t stored_vocab_size = 0;
  /// Its forward is not made of our blocks, which only estimate its costs.
  bool is_foreign = false;
  /// Of its attention, for context parallelism and for graphs.
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t head_dim = 0;
  int64_t window = 0;

  int64_t experts = 0;  ///< in each layer that has any
  int64_t expert_layers = 0;
  bool is_recurrent = false;
  /// A token's result depends on more of its row than attention can see, so no prefix is shared.
  bool needs_whole_rows = false;
  bool has_dense_mlp = false;  ///< of native code; a shared expert is one too
};

}  // namespace shardwright
