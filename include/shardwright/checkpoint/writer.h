#pragma once

#include <memory>

#include "shardwright/base/file_system.h"
#include "shardwright/checkpoint/state.h"

namespace shardwright::checkpoint {

/// Writes a checkpoint in one process, a parameter at a time, holding little more than that one in
/// memory. Nothing is at `path` until commit(). One thread at a time.
class Writer {
 public:
  /// `path` must be new or an empty folder.
  explicit Writer(const Path& path, FileSystem& files = local_file_system());
  Writer(Writer&&) noexcept;
  Writer& operator=(Writer&&) noexcept;
  /// Removes what was written, unless it was committed.
  ~Writer();

  /// `piece` has all the rows of its parameter. On return its tensors may be changed.
  void add(const Piece& piece);
  void commit(Metadata metadata, const Assets& assets = {});

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardwright::checkpoint
