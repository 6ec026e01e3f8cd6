#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/file_image.h"
#include "checkpoint/manifest.h"
#include "checkpoint/snapshot.h"
#include "checkpoint/staging.h"
#include "checkpoint/team.h"
#include "shardwright/checkpoint/checkpointer.h"

namespace shardwright::checkpoint {

/// One rank's share of a save, which no longer depends on the caller's tensors if the save is to
/// run in the background.
struct Capture {
  Manifest manifest;  ///< without steps, parts and assets
  Assets assets;
  PartImage image;
  std::vector<at::Tensor> steps;    ///< bytes: an int64 for each tensor with moments
  SnapshotBuffer::InFlight copies;  ///< from devices
};

/// What rank 0 does to the folder around a save.
struct Housekeeping {
  std::function<void()> before;
  std::function<void()> after;
};

/// The two halves of a save. Every rank calls them, and finishes one save before the next.
class Saver {
 public:
  Saver(Team team, const SaveOptions& options, FileSystem& files);

  /// On the training thread: checks the state, agrees on who writes what, and takes the snapshot.
  Capture capture(State state);
  /// On any thread: writes, and returns once the checkpoint is committed.
  void commit(Capture capture, const Path& path, const Housekeeping& housekeeping) const;
  /// As the checkpointer's. It may be called while another thread commits.
  void finish_snapshot() { buffer_.finish(); }

 private:
  void plan(const std::vector<Piece>& pieces);
  Capture snapshot(State state);
  void write_and_commit(Capture& capture, const Staging& staging) const;

  Team team_;
  SaveOptions options_;
  FileSystem* files_;
  SnapshotBuffer buffer_;
  /// The plan serves for as long as every rank's pieces are described as they were.
  std::optional<uint64_t> planned_for_;
  std::vector<TensorRecord> plan_;
};

}  // namespace shardwright::checkpoint
