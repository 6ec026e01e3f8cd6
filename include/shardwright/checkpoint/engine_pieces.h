#pragma once

#include "shardwright/checkpoint/state.h"
#include "shardwright/optim/adamw.h"

namespace shardwright::checkpoint {

/// This rank's part of an engine's weights, and of an optimizer's state if one is given, to save or
/// to load into. The pieces alias the live tensors.
inline std::vector<Piece> pieces_of(const Engine& engine, const AdamW* optimizer = nullptr) {
  std::vector<Piece> pieces;
  for (const ShardedParameter* parameter : engine.parameters()) {
    Piece& piece = pieces.emplace_back(
        Piece{parameter->name(), parameter->shape().vec(), parameter->rows(), parameter->shard()});
    if (const AdamW::State* state = optimizer != nullptr ? optimizer->state(*parameter) : nullptr) {
      piece.exp_avg = state->exp_avg;
      piece.exp_avg_sq = state->exp_avg_sq;
      piece.step = state->step;
    }
  }
  return pieces;
}

}  // namespace shardwright::checkpoint
