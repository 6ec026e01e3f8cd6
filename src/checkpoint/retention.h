#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardwright/base/file_system.h"

namespace shardwright::checkpoint {

/// Checkpoints that a load found unreadable, by normal_path(), each with the reason.
using KnownDamage = std::map<Path, std::string>;

/// The folders of saves in `folder` that never committed.
std::vector<Path> incomplete_saves(FileSystem& files, const Path& folder);

/// Readies `folder` for a save of `step`: removes what killed jobs left, and sets damaged
/// checkpoints aside, taking them off `damage`. Throws InputError if a sound one is as new as
/// `step`, since the next resume would take that.
void make_room(FileSystem& files, const Path& folder, int64_t step, KnownDamage& damage);

/// Removes all but the newest `keep` sound checkpoints and the multiples of `keep_every`. A failure
/// is only logged: nothing is lost by it.
void prune(FileSystem& files, const Path& folder, int64_t keep, int64_t keep_every);

}  // namespace shardwright::checkpoint
