#pragma once

#include "checkpoint/file_image.h"
#include "checkpoint/manifest.h"
#include "shardwright/base/file_system.h"

namespace shardwright::checkpoint {

struct WriteOptions {
  int64_t block_bytes = 0;
  bool require_finite = false;
};

/// Checksums, writes and syncs the files of one part, whose data must be on the host by now.
PartRecord write_part(FileSystem& files, const Path& checkpoint, int64_t part,
                      const PartImage& image, const WriteOptions& options);

}  // namespace shardwright::checkpoint
