#include "shardwright/checkpoint/folder.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/check.h"
#include "checkpoint/checked_file.h"
#include "checkpoint/manifest.h"
#include "checkpoint/retention.h"
#include "checkpoint/staging.h"
#include "shardwright/base/log.h"

namespace shardwright::checkpoint {
namespace {

const std::string kPrunedPrefix = "pruned-";
const std::string kSkippedPrefix = "skipped-";

Path prefixed_path(const Path& folder, const std::string& prefix, int64_t step) {
  return folder / fmt::format("{}step-{}", prefix, step);
}

/// The N of each name that is exactly PREFIXstep-N, in rising order.
std::vector<int64_t> steps_in(FileSystem& files, const Path& folder, const std::string& prefix) {
  std::vector<int64_t> steps;
  if (!files.exists(folder)) return steps;
  for (const std::string& name : files.list(folder)) {
    const std::string_view digits = std::string_view(name).substr(name.rfind('-') + 1);
    int64_t step = -1;
    std::from_chars(digits.data(), digits.data() + digits.size(), step);
    if (step >= 0 && prefixed_path("", prefix, step) == name) steps.push_back(step);
  }
  std::sort(steps.begin(), steps.end());
  return steps;
}

/// What the manifest and the files' sizes show to be wrong. Reads no tensors.
std::optional<std::string> evident_damage(FileSystem& files, const Path& checkpoint) {
  try {
    const Manifest manifest = parse_manifest(read_manifest_text(files, checkpoint), checkpoint);
    for (const auto& [name, file] : manifest.files()) open_recorded(files, checkpoint / name, file);
  } catch (const UnreadableError& error) {
    return error.what();
  }
  return std::nullopt;
}

void set_aside(FileSystem& files, const Path& folder, int64_t step, const std::string& reason) {
  const Path first_choice = prefixed_path(folder, kSkippedPrefix, step);
  Path aside = first_choice;
  for (int copy = 2; files.exists(aside); ++copy) {
    aside = fmt::format("{}.{}", first_choice.string(), copy);
  }
  files.rename(step_path(folder, step), aside);
  files.sync_directory(folder);
  log_warning(fmt::format("moved the unreadable step-{} to {}, where it stays until removed: {}",
                          step, aside.string(), reason));
}

/// Renames first, so that a kill halfway leaves nothing that looks like a checkpoint.
void remove_step(FileSystem& files, const Path& folder, int64_t step) {
  const Path doomed = prefixed_path(folder, kPrunedPrefix, step);
  files.rename(step_path(folder, step), doomed);
  files.sync_directory(folder);
  files.remove_all(doomed);
}

}  // namespace

bool is_checkpoint(const Path& path, FileSystem& files) {
  return files.exists(path / kManifestName);
}

std::vector<int64_t> committed_steps(const Path& folder, FileSystem& files) {
  return steps_in(files, folder, "");
}

Path step_path(const Path& folder, int64_t step) {
  return prefixed_path(folder, "", step);
}

std::vector<Path> incomplete_saves(FileSystem& files, const Path& folder) {
  std::vector<Path> paths;
  for (const int64_t step : steps_in(files, folder, kIncompletePrefix)) {
    paths.push_back(prefixed_path(folder, kIncompletePrefix, step));
  }
  return paths;
}

void make_room(FileSystem& files, const Path& folder, int64_t step, KnownDamage& damage) {
  for (const int64_t existing : committed_steps(folder, files)) {
    const Path path = normal_path(step_path(folder, existing));
    const auto known = damage.find(path);
    if (known == damage.end() && existing < step) continue;
    const auto reason = known != damage.end() ? known->second : evident_damage(files, path);
    if (!reason) {
      fail<InputError>(
          "cannot save step {} beside {}, which is not older. Resume from that one, move it away, "
          "or save to another folder.",
          step, path.string());
    }
    damage.erase(path);  // first, lest a failure leave it there to condemn a later save
    set_aside(files, folder, existing, *reason);
  }
  for (const std::string& prefix : {kIncompletePrefix, kPrunedPrefix}) {
    for (const int64_t leftover : steps_in(files, folder, prefix)) {
      files.remove_all(prefixed_path(folder, prefix, leftover));
    }
  }
}

void prune(FileSystem& files, const Path& folder, int64_t keep, int64_t keep_every) try {
  if (keep == 0) return;
  const std::vector<int64_t> steps = committed_steps(folder, files);
  int64_t kept = 1;  // the newest, which was just committed
  for (auto i = std::ssize(steps) - 2; i >= 0; --i) {
    const int64_t step = steps[i];
    if (kept == keep && keep_every > 0 && step % keep_every == 0) continue;
    if (const auto reason = evident_damage(files, step_path(folder, step))) {
      set_aside(files, folder, step, *reason);
    } else if (kept < keep) {
      ++kept;
    } else {
      remove_step(files, folder, step);
    }
  }
} catch (const Error& error) {
  log_warning(fmt::format("old checkpoints were not pruned: {}", error.what()));
}

}  // namespace shardwright::checkpoint
