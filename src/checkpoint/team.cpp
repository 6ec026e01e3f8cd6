#include "checkpoint/team.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <thread>

#include "base/check.h"
#include "shardwright/checkpoint/state.h"

namespace shardwright::checkpoint {
namespace {

/// An error as a letter for its type, then its message.
std::string encode(const std::exception& error) {
  char type = 'E';
  if (dynamic_cast<const IoError*>(&error) != nullptr) type = 'F';
  if (dynamic_cast<const InputError*>(&error) != nullptr) type = 'I';
  if (dynamic_cast<const UnreadableError*>(&error) != nullptr) type = 'U';
  return type + message_of(error);
}

[[noreturn]] void throw_decoded(const std::string& encoded) {
  const std::string message = encoded.substr(1);
  if (encoded.front() == 'F') throw IoError(message);
  if (encoded.front() == 'I') throw InputError(message);
  if (encoded.front() == 'U') throw UnreadableError(message);
  throw Error(message);
}

/// A network file system may be slow to show another machine's new file. Listing the folders above
/// it makes the client drop what it has cached of them.
bool appears(FileSystem& files, const Path& file) {
  constexpr auto kLongestPause = std::chrono::seconds(1);
  for (auto pause = std::chrono::milliseconds(10); !files.exists(file); pause *= 3) {
    if (pause > kLongestPause) return false;
    std::this_thread::sleep_for(pause);
    for (const Path& folder : {file.parent_path().parent_path(), file.parent_path()}) {
      if (files.exists(folder)) files.list(folder);
    }
  }
  return true;
}

}  // namespace

void Team::all(const Label& label, c10::function_ref<void()> action) const {
  std::string failure;
  try {
    action();
  } catch (const std::exception& error) {
    failure = encode(error);
  }
  const at::Tensor flags = at::zeros({group_.size()}, at::kByte);
  const std::span failed(flags.mutable_data_ptr<uint8_t>(), flags.numel());
  failed[rank()] = failure.empty() ? 0 : 1;
  group_.bitwise_or(flags, label);
  const auto first = static_cast<int>(std::find(failed.begin(), failed.end(), 1) - failed.begin());
  if (first == group_.size()) return;

  failure = group_.broadcast_object(std::move(failure), first, label);
  if (first != 0) failure.insert(1, fmt::format("rank {}: ", first));
  throw_decoded(failure);
}

std::string Team::root(const Label& label, c10::function_ref<std::string()> action) const {
  std::string result;
  all(label, [&] {
    if (is_root()) result = action();
  });
  return group_.broadcast_object(std::move(result), 0, label);
}

bool Team::any(const Label& label, bool flag) const {
  const at::Tensor flags = at::full({1}, flag ? 1 : 0, at::kByte);
  group_.bitwise_or(flags, label);
  return flags.item<int>() != 0;
}

void Team::check_shared(FileSystem& files, const Path& file) const {
  all("checkpoint: look for the folder", [&] {
    if (appears(files, file)) return;
    fail<InputError>(
        "this rank does not see the files that rank 0 has in {}. Give all ranks the same folder, "
        "on a file system that they share.",
        file.parent_path().string());
  });
}

void Team::probe(FileSystem& files, const Path& folder) const {
  const std::string name = root("checkpoint: write a probe", [&] {
    std::random_device random;
    std::string unique = fmt::format(".probe-{:08x}{:08x}", random(), random());
    files.create(folder / unique);
    return unique;
  });
  const auto remove_probe = [&] {
    if (is_root()) files.remove_all(folder / name);
  };
  try {
    check_shared(files, folder / name);
  } catch (const InputError&) {
    all("checkpoint: remove the probe", remove_probe);
    throw;
  }
  all("checkpoint: remove the probe", remove_probe);
}

}  // namespace shardwright::checkpoint
