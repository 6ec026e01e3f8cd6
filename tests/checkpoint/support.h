#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardwright/checkpoint/checkpointer.h"
#include "shardwright/checkpoint/folder.h"
#include "shardwright/checkpoint/reader.h"
#include "support/expect.h"

namespace shardwright::checkpoint {

using shardwright::testing::error_of;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr std::array kLayouts{OptimizerLayout::dp_reshardable,
                              OptimizerLayout::fully_sharded_model_space};

/// Runs `body` as each rank of a job, on a thread each, joined by Gloo.
void run_ranks(int ranks, const std::function<void(const DeviceMesh&)>& body);

struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
  at::ScalarType dtype = at::kFloat;
  bool has_moments = true;
};

/// Uneven and empty shards, a scalar, several dtypes, and a frozen parameter.
const std::vector<Parameter>& example_model();

/// One shard of a model's state, laid out as the engine does: views of flat buffers, with NaN in
/// the gaps. All values are a function of `step`, of the parameter and of the global index.
State state_at(int64_t step, int shard = 0, int shards = 1,
               const std::vector<Parameter>& model = example_model());
State state_at(int64_t step, const DeviceMesh& mesh);

/// Whether the pieces hold the same bits.
::testing::AssertionResult same(const State& actual, const State& expected);

/// Loads the newest checkpoint in one process, checks its values, and returns its step.
int64_t resumed_step(FileSystem& files, const Path& folder);

/// Files in memory that know what has been synced.
class MemoryFiles final : public FileSystem {
 public:
  /// What a power cut spares, beside what was synced. Unsynced data is always lost.
  enum class Spared : uint8_t { nothing, names_in_folder, all_names };

  MemoryFiles();
  std::unique_ptr<MemoryFiles> after_power_cut(Spared spared, const Path& folder) const;

  std::unique_ptr<ReadableFile> open(const Path& path) override;
  std::unique_ptr<WritableFile> create(const Path& path) override;
  std::unique_ptr<WritableFile> open_to_append(const Path& path) override;
  bool exists(const Path& path) override;
  std::vector<std::string> list(const Path& directory) override;
  void create_directories(const Path& directory) override;
  void rename(const Path& from, const Path& to) override;
  void remove_all(const Path& path) override;
  void sync_directory(const Path& directory) override;

  struct Node;

 private:
  std::shared_ptr<Node> find(const Path& path) const;
  std::shared_ptr<Node> get(const Path& path) const;

  mutable std::mutex mutex_;
  std::shared_ptr<Node> root_;
};

/// Passes calls on to other files. Calls a hook before each change, and counts what is read.
class WatchedFiles final : public FileSystem {
 public:
  using Hook = std::function<void(const std::string& action, const Path& path)>;

  explicit WatchedFiles(
      FileSystem& inner, Hook hook = [](auto&&...) {})
      : inner_(inner), hook_(std::move(hook)) {}

  std::unique_ptr<ReadableFile> open(const Path& path) override;
  std::unique_ptr<WritableFile> create(const Path& path) override;
  std::unique_ptr<WritableFile> open_to_append(const Path& path) override;
  bool exists(const Path& path) override { return inner_.exists(path); }
  std::vector<std::string> list(const Path& directory) override { return inner_.list(directory); }
  void create_directories(const Path& directory) override;
  void rename(const Path& from, const Path& to) override;
  void remove_all(const Path& path) override;
  void sync_directory(const Path& directory) override;

  uint64_t bytes_read = 0;

 private:
  FileSystem& inner_;
  Hook hook_;
};

/// Collects this process's warnings while it lives.
class Warnings {
 public:
  Warnings();
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;
  ~Warnings();

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

/// Saves state_at(step) for each step into `folder`.
void save_steps(FileSystem& files, const Path& folder, int ranks, const std::vector<int64_t>& steps,
                SaveOptions options = {});

void flip_bit(FileSystem& files, const Path& path, int64_t byte);

}  // namespace shardwright::checkpoint
