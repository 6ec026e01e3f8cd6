#pragma once

#include <cstdint>
#include <vector>

#include "shardwright/base/file_system.h"

namespace shardwright::checkpoint {

/// Whether `path` has a manifest, sound or not.
bool is_checkpoint(const Path& path, FileSystem& files = local_file_system());

/// The N of each step-N in `folder`, in rising order. A folder that is not there has none.
std::vector<int64_t> committed_steps(const Path& folder, FileSystem& files = local_file_system());

Path step_path(const Path& folder, int64_t step);

}  // namespace shardwright::checkpoint
