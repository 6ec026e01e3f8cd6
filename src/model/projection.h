#pragma once

#include <map>

#include "model/config.h"

namespace shardwright {

using WeightsByName = std::map<std::string, at::Tensor>;

struct ProjectionOptions {
  LoraConfig lora;
  ops::LinearOptions linear;     ///< of the layers' own product; adapters are never in FP8
  bool remakes_dropout = false;  ///< backward draws the masks again, and forward keeps none
};

/// Linear layers with one input, run as one product, with their adapters.
class Projection {
 public:
  /// The layers are `parent`.`names`[i]; their outputs lie side by side.
  Projection(const WeightsByName& weights, const std::string& parent,
             const std::vector<std::string>& names, const ProjectionOptions& options);

  /// `dropout_keys` has a random int64 for each token; if undefined, there is no dropout. `gated`
  /// is that of ops::LinearOptions.
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& dropout_keys,
                        at::Tensor* gated = nullptr) const;

  /// While this is on, the weights are cast to FP8 only once, and must not change.
  void keep_fp8_casts(bool on);

 private:
  at::Tensor project_dropped(size_t adapter, const at::Tensor& x,
                             const at::Tensor& dropout_keys) const;
  at::Tensor project_down(const at::Tensor& x, const at::Tensor& dropout_keys) const;

  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> biases_;
  std::vector<at::Tensor> lora_a_;
  std::vector<at::Tensor> lora_b_;  ///< one for each layer; with no columns if it is not adapted
  std::vector<at::Tensor> feature_keys_;  ///< for each A, a random int64 for each input
  double scale_ = 0;
  double dropout_;
  ops::LinearOptions linear_;
  bool remakes_dropout_;
  std::shared_ptr<ops::Fp8Cast> fp8_casts_;
};

}  // namespace shardwright
