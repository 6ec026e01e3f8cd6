#pragma once

#include <string>
#include <string_view>

namespace shardwright {

enum class SharpMode {
  off,        ///< ask for nothing, and probe nothing
  automatic,  ///< ask, report what NCCL chose, and go on
  require,    ///< likewise, but throw InputError on every rank unless it is in use
};

/// A switch serves few groups, so only one asks.
enum class SharpGroup { shards, replicas };

/// Whether a mesh asks the network's switches to do its reductions. The same on every rank.
struct SharpOptions {
  /// From "off", "auto" or "require", and "shards" or "replicas". Throws InputError on others.
  static SharpOptions named(std::string_view mode, std::string_view group = "shards");

  SharpMode mode = SharpMode::off;
  SharpGroup group = SharpGroup::shards;
};

/// In rising order: across machines, NCCL may use NVLink SHARP inside each as well.
enum class SharpKind { none, nvlink, infiniband };

/// What NCCL really chose. The same on every rank.
struct SharpReport {
  SharpKind kind = SharpKind::none;
  /// One line: the kind in use, or why none is, and any variable that conflicts.
  std::string summary = "SHARP: off";
};

}  // namespace shardwright
