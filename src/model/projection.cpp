#include "model/projection.h"

#include <ATen/ATen.h>

#include "base/random.h"
#include "ops/kernels.h"
#include "ops/recompute.h"

namespace shardwright {
namespace {

at::Tensor keys_for_features(const std::string& path, const at::Tensor& lora_a) {
  const RandomField field(0, path);
  std::vector<int64_t> keys(lora_a.size(1));
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = static_cast<int64_t>(field.bits(i));
  return at::tensor(keys).to(lora_a.device());
}

/// The mask is a hash of each element's token and feature, and so the same on any mesh.
at::Tensor dropout_mask(const at::Tensor& token_keys, const at::Tensor& feature_keys, double rate) {
  constexpr int64_t kOddMultiplier = 0x2545f4914f6cdd1d;
  const at::Tensor bits = token_keys.unsqueeze(1).bitwise_xor(feature_keys).mul_(kOddMultiplier);
  bits.bitwise_xor_(bits.bitwise_right_shift(32)).mul_(kOddMultiplier);
  const auto threshold = static_cast<int64_t>((rate - 0.5) * 0x1p64);
  return bits.ge(threshold);
}

at::Tensor drop_out(const at::Tensor& x, const at::Tensor& mask, double rate) {
  return x * mask / (1 - rate);
}

}  // namespace

Projection::Projection(const WeightsByName& weights, const std::string& parent,
                       const std::vector<std::string>& names, const ProjectionOptions& options)
    : dropout_(options.lora.dropout),
      linear_(options.linear),
      remakes_dropout_(options.remakes_dropout) {
  for (const std::string& name : names) {
    const std::string path = std::string(parent).append(".").append(name);
    const at::Tensor& weight = weights_.emplace_back(weights.at(path + ".weight"));
    if (weights.contains(path + ".bias")) biases_.push_back(weights.at(path + ".bias"));
    if (!weights.contains(path + ".lora_A.weight")) {
      lora_b_.push_back(at::empty({weight.size(0), 0}, weight.options()));
      continue;
    }
    lora_a_.push_back(weights.at(path + ".lora_A.weight"));
    lora_b_.push_back(weights.at(path + ".lora_B.weight"));
    if (dropout_ > 0) feature_keys_.push_back(keys_for_features(path, lora_a_.back()));
    scale_ = options.lora.alpha / static_cast<double>(options.lora.rank);
  }
}

at::Tensor Projection::project_dropped(size_t adapter, const at::Tensor& x,
                                       const at::Tensor& dropout_keys) const {
  const at::Tensor mask = dropout_mask(dropout_keys, feature_keys_[adapter], dropout_);
  const at::Tensor dropped = drop_out(x, mask, dropout_);
  at::Tensor result = ops::linear(dropped, {lora_a_[adapter]});
  if (!remakes_dropout_) return result;

  // Backward remakes them in the reverse order, so the mask comes first.
  const auto drop_again = [rate = dropout_](at::TensorList in) {
    return drop_out(in[0], in[1], rate);
  };
  const auto draw_again = [rate = dropout_](at::TensorList in) {
    return dropout_mask(in[0], in[1], rate);
  };
  result = ops::remake_in_backward(result, {dropped, {x, mask}, drop_again});
  return ops::remake_in_backward(result,
                                 {mask, {dropout_keys, feature_keys_[adapter]}, draw_again});
}

at::Tensor Projection::project_down(const at::Tensor& x, const at::Tensor& dropout_keys) const {
  if (dropout_ == 0 || !dropout_keys.defined()) return ops::linear(x, lora_a_);
  std::vector<at::Tensor> parts;
  parts.reserve(lora_a_.size());
  for (size_t i = 0; i < lora_a_.size(); ++i) parts.push_back(project_dropped(i, x, dropout_keys));
  return at::cat(parts, 1);
}

void Projection::keep_fp8_casts(bool on) {
  fp8_casts_ = on ? std::make_shared<ops::Fp8Cast>() : nullptr;
}

at::Tensor Projection::operator()(const at::Tensor& x, const at::Tensor& dropout_keys,
                                  at::Tensor* gated) const {
  ops::LinearOptions options = linear_;
  options.kept_casts = fp8_casts_.get();
  if (lora_a_.empty()) options.gated = gated;
  at::Tensor y = ops::linear(x, weights_, biases_, options);
  if (lora_a_.empty()) return y;
  // The zeros of the block matrix cost less than a pass over y for each adapter would.
  const at::Tensor up = lora_b_.size() == 1 ? lora_b_.front() : at::block_diag(lora_b_);
  return y.addmm_(project_down(x, dropout_keys), up.t(), /*beta=*/1, scale_);
}

}  // namespace shardwright
