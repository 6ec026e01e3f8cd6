#pragma once

#include "checkpoint/team.h"
#include "shardwright/checkpoint/checkpointer.h"

namespace shardwright::checkpoint {

/// Fills every rank's pieces from the checkpoint at `path`. Only rank 0 reads the manifest.
Loaded load_pieces(const Team& team, FileSystem& files, const Path& path,
                   const std::vector<Piece>& pieces, const LoadOptions& options);

}  // namespace shardwright::checkpoint
