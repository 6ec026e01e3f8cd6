#pragma once

#include <c10/util/FunctionRef.h>

#include <string>

#include "shardwright/base/file_system.h"
#include "shardwright/comm/group.h"

namespace shardwright::checkpoint {

/// The ranks of a job, going through local steps that succeed on all or fail on all.
class Team {
 public:
  explicit Team(Group group) : group_(std::move(group)) {}

  const Group& group() const { return group_; }
  int rank() const { return group_.rank(); }
  bool is_root() const { return rank() == 0; }

  /// Runs `action`, which must not communicate. If it throws anywhere, every rank throws the error
  /// of the first rank that had one.
  void all(const Label& label, c10::function_ref<void()> action) const;
  /// The same for an action of rank 0 alone, whose result every rank gets.
  std::string root(const Label& label, c10::function_ref<std::string()> action) const;
  bool any(const Label& label, bool flag) const;

  /// Throws InputError unless every rank sees `file`, which rank 0 does.
  void check_shared(FileSystem& files, const Path& file) const;
  /// Rank 0 writes a file into `folder`, checks that all see it, and removes it.
  void probe(FileSystem& files, const Path& folder) const;

 private:
  Group group_;
};

}  // namespace shardwright::checkpoint
