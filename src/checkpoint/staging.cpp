#include "checkpoint/staging.h"

#include "base/check.h"
#include "checkpoint/checksum.h"
#include "checkpoint/pieces.h"
#include "shardwright/base/log.h"

namespace shardwright::checkpoint {
namespace {

bool is_free(FileSystem& files, const Path& path) {
  // Only a folder has a "." in it.
  return !files.exists(path) || (files.exists(path / ".") && files.list(path).empty());
}

}  // namespace

Path normal_path(const Path& path) {
  if (path.empty()) fail<InputError>("the path of a checkpoint is empty");
  // ".." is left to the file system, for which it depends on links.
  Path normal;
  for (const Path& name : std::filesystem::absolute(path)) {
    if (!name.empty() && name != ".") normal /= name;
  }
  return normal;
}

void create_durably(FileSystem& files, const Path& folder) {
  if (files.exists(folder)) return;
  create_durably(files, folder.parent_path());
  files.create_directories(folder);
  files.sync_directory(folder.parent_path());
}

Staging::Staging(FileSystem& files, const Path& target)
    : files_(&files),
      target_(normal_path(target)),
      path_(target_.parent_path() / (kIncompletePrefix + target_.filename().string())) {}

void Staging::begin() const {
  if (!is_free(*files_, target_)) {
    fail<InputError>(
        "{} already exists, and a save never overwrites. Choose another path, or remove it first.",
        target_.string());
  }
  create_durably(*files_, target_.parent_path());
  files_->remove_all(path_);
  for (const Section section : kSections) files_->create_directories(path_ / folder_of(section));
}

void Staging::commit(Manifest manifest, const Assets& assets) const {
  if (!assets.empty()) files_->create_directories(path_ / kAssetsFolder);
  for (const auto& [name, bytes] : assets) {
    check_asset_name(name);
    files_->write_text(path_ / kAssetsFolder / name, bytes);
    manifest.assets[name] = {bytes.size(), bytes.size(), checksum(bytes)};
  }
  // Older checkpoints may be pruned on the strength of this one, so it must be one that we can
  // read.
  const std::string text = format_manifest(manifest);
  parse_manifest(text, path_);
  files_->write_text(path_ / kManifestName, text);

  if (!assets.empty()) files_->sync_directory(path_ / kAssetsFolder);
  for (const Section section : kSections) files_->sync_directory(path_ / folder_of(section));
  files_->sync_directory(path_);
  files_->rename(path_, target_);
  files_->sync_directory(target_.parent_path());
}

void Staging::abandon() const noexcept {
  try {
    files_->remove_all(path_);
  } catch (const std::exception& error) {
    log_warning(error.what());
  }
}

}  // namespace shardwright::checkpoint
