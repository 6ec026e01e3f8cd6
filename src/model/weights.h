#pragma once

#include "model/decoder.h"
#include "model/stored_weights.h"

namespace shardwright {

/// A decoder's own weights, or those of its adapters.
enum class WeightSet { base, adapter };

std::vector<WeightInfo> weights_in(const Decoder& decoder, WeightSet set);

/// Each rank reads only its own rows.
void load_weights(const Decoder& decoder, WeightSet set, const StoredWeights& stored);

/// Draws as transformers and PEFT do. A value depends on the seed, the name and its index alone.
void initialize_weights(const Decoder& decoder, WeightSet set, uint64_t seed);

/// For a benchmark on a GPU: the base's matrices are drawn by the device, which is many times as
/// fast, and gives other values on another mesh.
void initialize_base_on_device(const Decoder& decoder);

}  // namespace shardwright
