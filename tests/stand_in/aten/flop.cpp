#include "stand_in/aten/substitutes.h"

namespace stand_in {
namespace {

/// Packed documents each count as the longest, since their lengths are on the device.
double attention_flop(const Call& call, bool is_backward) {
  const at::Tensor q = call.tensor("query");
  const bool tokens_first = !call.schema.name().starts_with("aten::_scaled");
  const int64_t keys =
      q.dim() == 3 ? call["max_k"].toInt() : call.tensor("key").size(tokens_first ? 1 : 2);
  const double products = is_backward ? 5 : 2;
  const double seen = call["is_causal"].toBool() ? 0.5 : 1;
  return 2 * products * seen * static_cast<double>(q.numel() * keys);
}

}  // namespace

double flop_of(const Call& call) {
  const std::string& name = call.schema.name();
  if (name.find("attention") != std::string::npos) {
    return attention_flop(call, name.ends_with("backward"));
  }
  const at::Tensor right = call.tensor("mat2");
  return right.defined() ? 2 * static_cast<double>(call.result(0).numel() * right.size(-2)) : 0;
}

}  // namespace stand_in
