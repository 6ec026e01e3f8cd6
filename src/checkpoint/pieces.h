#pragma once

#include <span>

#include "shardwright/checkpoint/reader.h"
#include "shardwright/checkpoint/state.h"

namespace shardwright::checkpoint {

/// The weight alone, or all three.
std::span<const Role> roles(bool has_moments);

/// The name of a moment in the optimizer's files, or of a weight in the model's.
std::string stored_name(const std::string& name, Role role);

/// Without the step, which may be on a device.
TensorInfo info_of(const Piece& piece);

/// These throw InputError for a description that contradicts itself.
void check_piece(const Piece& piece);
void check_pieces(const std::vector<Piece>& pieces);
void check_asset_name(const std::string& name);

/// The first few names, for a message.
std::string some_of(const std::vector<std::string>& names);

}  // namespace shardwright::checkpoint
