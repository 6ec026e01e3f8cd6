#pragma once

#include "blocks/linear.h"

namespace shardwright {

struct MlpConfig {
  int64_t width = 0;
  bool bias = false;
  ops::Gating gating;
  bool is_fused = false;  ///< its files have one gate_up_proj
  std::string width_field = "intermediate_size";
};

/// down(activation(gate(x)) * up(x)).
class GatedMlp : public Sublayer {
 public:
  static constexpr auto kModuleType = "MLP";

  GatedMlp(Builder& builder, const std::string& path, const MlpConfig& config);

  at::Tensor forward(const ops::Remakable& x, const Inputs& inputs) const override;
  Cost cost(const Load& load) const override;
  /// The part of its cost that is its input.
  int64_t input_bytes(const Load& load) const;

  std::map<std::string, int64_t> gemm_widths() const override {
    return {{config_.width_field, config_.width}};
  }

 private:
  std::vector<Linear::Output> projections() const;
  at::Tensor run(const ops::Remakable& x, const Inputs& inputs) const;
  at::Tensor run_in_tiles(const at::Tensor& x, const Inputs& inputs) const;
  Cost cost_of_run(const Load& load) const;

  MlpConfig config_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace shardwright
