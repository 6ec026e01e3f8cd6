#pragma once

#include "shardwright/shard/engine.h"

namespace shardwright {

/// The 2-norm of all of an engine's gradients, each element counted once: an fp32 scalar on its
/// device, with the same bits on every rank. Every rank calls it; the host does not wait.
at::Tensor gradient_norm(const Engine& engine);

/// Scales the gradients down to a norm of at most `max_norm`, and returns the norm before. AdamW
/// needs no such pass: it clips as it updates.
at::Tensor clip_gradients(const Engine& engine, double max_norm);

}  // namespace shardwright
