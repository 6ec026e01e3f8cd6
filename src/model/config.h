#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/rotary.h"
#include "shardwright/base/file_system.h"

namespace shardwright {

/// What a Hugging Face config.json says of a decoder's mathematics.
struct DecoderConfig {
  /// Throws InputError, naming the field, for anything that is not implemented.
  static DecoderConfig parse(const std::string& json, const std::string& file_name = "config.json");

  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t mlp_size = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  /// For each layer, how many tokens one attends to; 0 is all.
  std::vector<int64_t> windows;
  Rotary rotary;
  double norm_eps = 0;
  double init_deviation = 0;
  /// The embedding of this token gets no gradient from its lookups. -1 is none.
  int64_t padding_token = -1;
  bool tied_head = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;

  int64_t layers() const { return std::ssize(windows); }
};

/// Low-rank adapters, as PEFT defines them: a layer gives W x + (alpha / rank) B A dropout(x).
struct LoraConfig {
  int64_t rank = 0;  ///< 0 trains the model's own weights
  double alpha = 0;
  double dropout = 0;
  /// Each is a layer's name or the dotted end of one. If empty, every linear layer but the head.
  std::vector<std::string> targets;

  bool enabled() const { return rank > 0; }
};

}  // namespace shardwright
