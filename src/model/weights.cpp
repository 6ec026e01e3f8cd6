#include "model/weights.h"

#include <ATen/ATen.h>

#include "base/random.h"

namespace shardwright {
namespace {

void initialize(const WeightInfo& weight, const ShardedParameter& parameter,
                const DecoderConfig& config, uint64_t seed) {
  const RandomField field(seed, weight.name);
  const RowRange rows = parameter.rows();
  const int64_t width = row_width(weight.shape);
  const at::Tensor& shard = parameter.shard();
  switch (weight.kind) {
    case WeightKind::embedding:
    case WeightKind::matrix:
      field.fill_normal(shard, rows.begin * width, config.init_deviation);
      break;
    case WeightKind::lora_a:
      field.fill_uniform(shard, rows.begin * width, 1 / std::sqrt(static_cast<double>(width)));
      break;
    case WeightKind::norm:
      shard.fill_(1);
      break;
    case WeightKind::bias:
    case WeightKind::lora_b:
      shard.zero_();
      break;
  }
  const int64_t padding = config.padding_token;
  if (weight.kind == WeightKind::embedding && padding >= rows.begin && padding < rows.end) {
    shard[padding - rows.begin].zero_();
  }
}

}  // namespace

std::vector<WeightInfo> weights_in(const Decoder& decoder, WeightSet set) {
  std::vector<WeightInfo> weights = decoder.layout().weights;
  std::erase_if(weights,
                [&](const WeightInfo& w) { return w.is_adapter() != (set == WeightSet::adapter); });
  return weights;
}

void load_weights(const Decoder& decoder, WeightSet set, const StoredWeights& stored) {
  for (const WeightInfo& weight : weights_in(decoder, set)) {
    const ShardedParameter& parameter = decoder.parameter(weight);
    stored.read_rows(weight.name, parameter.rows(), parameter.shard());
  }
}

void initialize_weights(const Decoder& decoder, WeightSet set, uint64_t seed) {
  for (const WeightInfo& weight : weights_in(decoder, set)) {
    initialize(weight, decoder.parameter(weight), decoder.config(), seed);
  }
}

void initialize_base_on_device(const Decoder& decoder) {
  for (const WeightInfo& weight : weights_in(decoder, WeightSet::base)) {
    const ShardedParameter& parameter = decoder.parameter(weight);
    const at::Tensor& shard = parameter.shard();
    if (weight.shape.size() == 1) {
      initialize(weight, parameter, decoder.config(), /*seed=*/0);
    } else if (shard.is_cpu()) {
      const at::Tensor values =
          at::empty(shard.sizes(), shard.options().device(parameter.full().device()));
      shard.copy_(values.normal_(0, decoder.config().init_deviation));
    } else {
      shard.normal_(0, decoder.config().init_deviation);
    }
  }
}

}  // namespace shardwright
