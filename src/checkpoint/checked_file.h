#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/manifest.h"
#include "shardwright/base/safetensors.h"

namespace shardwright::checkpoint {

/// Throws UnreadableError if the file is missing, or has another size than `record` says.
std::unique_ptr<ReadableFile> open_recorded(FileSystem& files, const Path& path,
                                            const FileRecord& record);
/// The bytes that `record` vouches for. Throws UnreadableError if they fail its checksum.
std::string read_recorded(const ReadableFile& file, const Path& path, const FileRecord& record);

/// A part's safetensors file, read through its checksums. Damage is an UnreadableError.
class CheckedFile {
 public:
  CheckedFile(FileSystem& files, Path path, const FileRecord& record, int64_t block_bytes);

  /// Call it before any read.
  SafetensorsHeader read_header();
  /// Reads the blocks that the range touches. Reads in rising order read no block twice.
  void read(uint64_t offset, std::span<std::byte> into);
  void verify();
  /// Frees the descriptor and the cached block. A later read opens the file again.
  void close();

  const Path& path() const { return path_; }

 private:
  const ReadableFile& file();
  void read_blocks(uint64_t first, std::span<std::byte> into);
  std::span<const std::byte> cached_block(uint64_t index);
  uint64_t data_bytes() const { return record_.size - record_.checked_bytes; }

  FileSystem* files_;
  Path path_;
  FileRecord record_;
  uint64_t block_bytes_;
  std::vector<uint64_t> checksums_;
  std::unique_ptr<ReadableFile> file_;
  std::optional<uint64_t> cached_index_;
  std::vector<std::byte> cache_;
};

}  // namespace shardwright::checkpoint
