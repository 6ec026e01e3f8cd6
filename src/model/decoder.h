#pragma once

#include "model/layout.h"
#include "model/projection.h"
#include "ops/context_attention.h"
#include "ops/recompute.h"
#include "shardwright/shard/engine.h"

namespace shardwright {

/// This rank's tokens of one forward pass. The tensors are on the device, and but for the last
/// int64.
struct Batch {
  ops::ContextSplit split;
  at::Tensor tokens;
  at::Tensor positions;     ///< in each token's own document
  at::Tensor predictors;    ///< the indices of the tokens whose next token is a target
  at::Tensor labels;        ///< those targets
  at::Tensor dropout_keys;  ///< random bits for each token; undefined for no dropout
  at::Tensor weights;       ///< fp32, of each target's loss; undefined for ones
};

/// What backward makes again, so that forward need not keep it.
enum class Recompute {
  none,
  selective,  ///< the outputs of the operators that need no matrix product
  full,       ///< all but each layer's input
};

struct DecoderOptions {
  ShardOptions sharding;
  WrapPolicy wrap_policy;
  LoraConfig lora;
  Recompute recompute = Recompute::none;
  /// The layers' matrix products are in FP8.
  bool fp8 = false;
  /// Of the trained weights' masters, and so of their gradients and moments.
  at::ScalarType state_dtype = at::kFloat;
  ops::AttentionBackend attention = ops::AttentionBackend::automatic;
  /// The products' kernels are chosen by timing.
  bool tuned = false;
};

/// Throws InputError if a model of this shape cannot run with these options on any device.
void check_options(const DecoderConfig& config, const DecoderOptions& options);

/// A Llama-style decoder whose weights are units of an engine. They start as zeros.
class Decoder {
 public:
  Decoder(DecoderConfig config, DecoderOptions options, Engine& engine);

  const DecoderConfig& config() const { return config_; }
  const ModelLayout& layout() const { return layout_; }
  const Engine& engine() const { return engine_; }
  ShardedParameter& parameter(const WeightInfo& weight) const {
    return *parameters_.at(weight.name);
  }

  /// `scale` times the sum of the losses of the batch's targets. With gradients on, one backward
  /// must follow that starts at the loss, unscaled: the head's gradient is in place already.
  ops::HeadLoss loss(const Batch& batch, double scale);
  /// What the head would see for each token.
  at::Tensor hidden_states(const Batch& batch);
  /// As that of Projection, for the passes of one step.
  void keep_fp8_casts(bool on);

 private:
  struct Layer {
    Unit* unit;  ///< null where the wrap policy made none, as are the two below
    Unit* attention_unit;
    Unit* mlp_unit;
    int64_t window;
    at::Tensor attention_norm;
    at::Tensor mlp_norm;
    at::Tensor query_norm;
    at::Tensor key_norm;
    Projection qkv;
    Projection output;
    Projection gate_up;
    Projection down;
  };

  struct Inputs {
    Batch batch;
    ops::RotaryTable rotary;
  };

  /// The latest output and the residual. Their sum is left for the next norm's kernel.
  using Stream = std::vector<at::Tensor>;

  void add_units();
  Layer make_layer(const WeightsByName& weights, int64_t index) const;
  Unit* unit_at(const std::string& path) const;
  template <typename Forward>
  auto within(Unit* unit, const Forward& forward);

  at::Tensor run_body(const Batch& batch);
  Stream run_layer(const Layer& layer, const Stream& stream, const Inputs& inputs);
  at::Tensor attend(const Layer& layer, const ops::Recipe& x, const Inputs& inputs) const;
  at::Tensor feed(const Layer& layer, const ops::Recipe& x, const Batch& batch) const;
  at::Tensor project(const Projection& projection, const ops::Recipe& x, const Batch& batch,
                     at::Tensor* gated = nullptr) const;
  ops::Recipe recipe_of(const ops::Normed& normed, const at::Tensor& weight) const;

  bool is_selective() const { return options_.recompute == Recompute::selective; }
  ops::Amax amax() const { return options_.fp8 ? ops::Amax::kFind : ops::Amax::kSkip; }

  DecoderConfig config_;
  DecoderOptions options_;
  ModelLayout layout_;
  Engine& engine_;
  std::map<std::string, Unit*> units_;
  std::map<std::string, ShardedParameter*> parameters_;
  std::vector<Layer> layers_;
};

}  // namespace shardwright
