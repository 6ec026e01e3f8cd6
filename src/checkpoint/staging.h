#pragma once

#include <string>

#include "checkpoint/manifest.h"
#include "shardwright/base/file_system.h"

namespace shardwright::checkpoint {

inline const std::string kIncompletePrefix = "incomplete-";

/// Absolute and with no trailing separator, so that it has a name and a parent.
Path normal_path(const Path& path);

/// Creates a folder and any parents, all of which then survive a power cut.
void create_durably(FileSystem& files, const Path& folder);

/// The folder in which a checkpoint is put together, beside the path that it is to have. One
/// process begins and commits it; any may write parts into it in between.
class Staging {
 public:
  Staging(FileSystem& files, const Path& target);

  const Path& path() const { return path_; }

  /// Makes the folder, in place of one that a killed save left. Throws InputError if something
  /// other than an empty folder is at the target.
  void begin() const;
  /// Adds the assets and the manifest, and gives the folder its real name. The parts must be
  /// synced.
  void commit(Manifest manifest, const Assets& assets) const;
  /// Frees the space of a save that failed, if it can.
  void abandon() const noexcept;

 private:
  FileSystem* files_;
  Path target_;
  Path path_;
};

}  // namespace shardwright::checkpoint
