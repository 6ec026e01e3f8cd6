#pragma once

#include "shardwright/optim/adamw.h"
#include "train/job.h"

namespace shardwright {

/// Finds all that can be wrong with a model before any rank starts, and throws
/// InputError. Returns what the command needs to know of the model.
nlohmann::json check_model(const ModelJob& job);

/// Fills the weights that a run does not train, which its checkpoints do not hold.
void fill_frozen_weights(const ModelJob& job, const Decoder& decoder, uint64_t seed);
/// Fills the weights that it trains, for a run that starts from no checkpoint.
void fill_trained_weights(const ModelJob& job, const Decoder& decoder, uint64_t seed);

/// Two groups: matrices decay; norms and biases don't.
std::vector<ParameterGroup> parameter_groups(const Engine& engine, const AdamWSettings& settings);
AdamWOptions optimizer_options(const Job& job);

}  // namespace shardwright
