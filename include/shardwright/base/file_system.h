#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

using Path = std::filesystem::path;

/// An open file. Reads may come from several threads at once.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;
  virtual uint64_t size() const = 0;
  /// Fills all of `into`, or throws.
  virtual void read(uint64_t offset, std::span<std::byte> into) const = 0;
  /// The whole file, mapped read-only for as long as this object lives.
  virtual std::span<const std::byte> map() = 0;
};

/// An open file that grows at its end. One thread at a time.
class WritableFile {
 public:
  virtual ~WritableFile() = default;
  virtual void append(std::span<const std::byte> bytes) = 0;
  /// Returns when all that was appended would survive a power cut.
  virtual void sync() = 0;
};

/// The seam that all file access goes through, so that tests can fill the disk or lose unsynced
/// writes. Safe on any thread. Every failure is an IoError.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual std::unique_ptr<ReadableFile> open(const Path& path) = 0;
  /// Makes an empty file, in place of any that was there.
  virtual std::unique_ptr<WritableFile> create(const Path& path) = 0;
  virtual std::unique_ptr<WritableFile> open_to_append(const Path& path) = 0;

  virtual bool exists(const Path& path) = 0;
  /// The names in a directory, sorted.
  virtual std::vector<std::string> list(const Path& directory) = 0;
  virtual void create_directories(const Path& directory) = 0;
  virtual void rename(const Path& from, const Path& to) = 0;
  /// Removes a file or a whole tree. A path that is not there is no error.
  virtual void remove_all(const Path& path) = 0;
  /// Makes the directory's entries (new, renamed and removed names) survive a power cut.
  virtual void sync_directory(const Path& directory) = 0;

  std::string read_text(const Path& path);
  /// Creates, writes and syncs a file.
  void write_text(const Path& path, std::string_view text);
};

/// The operating system's files.
FileSystem& local_file_system();

}  // namespace shardwright
