// Whatever happens during a save, the last committed checkpoint loads.

#include <sys/wait.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <atomic>
#include <csignal>
#include <set>
#include <thread>

#include "checkpoint/support.h"
#include "support/temp_dir.h"

namespace shardwright::checkpoint {
namespace {

using ::testing::AnyOf;
using Spared = MemoryFiles::Spared;

/// Makes the `change`-th change to the files on `victim` fail during a second save, and returns
/// what that change was. Nothing, if the save made fewer.
std::string fail_second_save(int victim, int change, bool background) {
  MemoryFiles files;
  save_steps(files, "/run", 1, {1});
  std::string action;
  std::string fault;
  std::array<std::string, 2> errors;
  const Warnings warnings;
  run_ranks(2, [&](const DeviceMesh& mesh) {
    WatchedFiles faulty(files, [&](const std::string& what, const Path& path) {
      if (mesh.rank() != victim || change-- != 0) return;
      action = what;
      fault = "cannot " + what + " " + path.string() + ": No space left on device";
      throw IoError(fault);
    });
    Checkpointer checkpointer(mesh, {.background = background, .keep = 1}, faulty);
    try {
      checkpointer.save_step("/run", state_at(2, mesh));
      checkpointer.wait();
    } catch (const IoError& error) {
      errors[mesh.rank()] = error.what();
    }
    // The two ranks meet again, which a rank that had left the save early could not.
    checkpointer.load_newest("/run", state_at(99, mesh).pieces);
  });
  SCOPED_TRACE(fault);
  EXPECT_EQ(errors[0], errors[1]);
  if (errors[0].empty()) {
    EXPECT_EQ(resumed_step(*files.after_power_cut(Spared::nothing, ""), "/run"), 2);
    EXPECT_THAT(warnings.text(), HasSubstr(fault)) << "only pruning may fail quietly";
  } else {
    EXPECT_THAT(errors[0], HasSubstr(fault));
    EXPECT_THAT(Reader("/run/step-1", files).verify(), IsEmpty());
    EXPECT_THAT(resumed_step(files, "/run"), AnyOf(1, 2));
  }
  save_steps(files, "/run", 1, {3}, {.keep = 1});
  EXPECT_THAT(files.list("/run"), ElementsAre("step-3"));
  return action;
}

TEST(Faults, AFailureOfAnyChangeReachesAllRanksAndLosesNothing) {
  for (const bool background : {true, false}) {
    std::set<std::string> actions;
    for (const int victim : {0, 1}) {
      for (int change = 0;; ++change) {
        const std::string action = fail_second_save(victim, change, background);
        if (action.empty()) break;
        actions.insert(action);
      }
    }
    EXPECT_THAT(actions, ElementsAre("create", "remove", "rename", "sync", "write"));
  }
}

TEST(Faults, AFullDiskInTheBackgroundShowsWithoutWaitingAndFreesItsSpace) {
  MemoryFiles files;
  save_steps(files, "/run", 2, {1});
  run_ranks(2, [&](const DeviceMesh& mesh) {
    std::atomic<bool> full = mesh.rank() == 1;
    WatchedFiles faulty(files, [&](const std::string& action, const Path& path) {
      if (full && action == "write") throw IoError(path.string() + ": No space left on device");
    });
    Checkpointer checkpointer(mesh, {.keep = 1}, faulty);
    const std::string expected =
        "rank 1: /run/incomplete-step-2/model/part-00001.safetensors: No space left on device";
    checkpointer.save_step("/run", state_at(2, mesh));
    while (checkpointer.busy()) std::this_thread::yield();
    EXPECT_TRUE(checkpointer.failed());
    if (mesh.rank() == 0) {
      EXPECT_THAT(files.list("/run"), ElementsAre("step-1"));
    }
    EXPECT_EQ(error_of<IoError>([&] { checkpointer.wait(); }), expected);
    EXPECT_FALSE(checkpointer.failed());

    checkpointer.save_step("/run", state_at(2, mesh));
    EXPECT_EQ(error_of<IoError>([&] { checkpointer.save_step("/run", state_at(3, mesh)); }),
              expected);
    full = false;
    checkpointer.save_step("/run", state_at(2, mesh));
    checkpointer.wait();
  });
  EXPECT_EQ(resumed_step(files, "/run"), 2);
}

TEST(Faults, APowerCutAtAnyMomentLosesNothingThatWasCommitted) {
  const Path folder = "/new/run";
  MemoryFiles files;
  std::atomic<int64_t> committed = -1;
  std::mutex mutex;
  std::vector<std::pair<int64_t, std::unique_ptr<MemoryFiles>>> disks;
  const auto cut_power = [&](auto&&...) {
    const std::lock_guard lock(mutex);
    for (const Spared spared : {Spared::nothing, Spared::names_in_folder, Spared::all_names}) {
      const int64_t promised = committed;
      disks.emplace_back(promised, files.after_power_cut(spared, folder));
    }
  };
  run_ranks(2, [&](const DeviceMesh& mesh) {
    WatchedFiles watched(files, cut_power);
    Checkpointer checkpointer(mesh, {.background = false, .keep = 1}, watched);
    for (const int step : {1, 2}) {
      checkpointer.save_step(folder, state_at(step, mesh));
      committed = step;
      cut_power();
    }
  });
  const Warnings warnings;
  ASSERT_GT(disks.size(), 100);
  for (const auto& [promised, disk] : disks) {
    ASSERT_GE(resumed_step(*disk, folder), promised);
    for (const int64_t step : committed_steps(folder, *disk)) {
      ASSERT_THAT(Reader(step_path(folder, step), *disk).verify(), IsEmpty());
    }
  }
}

/// One real process of a two-rank job, which kills itself before its `change`-th change.
[[noreturn]] void be_rank(int rank, const Path& root, int change) {
  try {
    const auto store = c10::make_intrusive<c10d::FileStore>((root / "store").string(), 2);
    const DeviceMesh mesh({rank, 2, c10::kCPU, store, std::chrono::seconds(30)});
    WatchedFiles doomed(local_file_system(), [&](auto&&...) {
      if (change-- == 0) std::raise(SIGKILL);
    });
    Checkpointer checkpointer(mesh, {.keep = 1}, doomed);
    checkpointer.save_step(root / "run", state_at(2, mesh));
    checkpointer.wait();
    std::_Exit(0);
  } catch (const CommError&) {
    std::_Exit(0);
  } catch (...) {
    std::_Exit(1);
  }
}

bool job_was_killed(const Path& root, int victim, int change) {
  std::array<pid_t, 2> children{};
  for (const int rank : {0, 1}) {
    children[rank] = ::fork();
    if (children[rank] == 0) be_rank(rank, root, rank == victim ? change : -1);
  }
  bool killed = false;
  for (const pid_t child : children) {
    int status = 0;
    ::waitpid(child, &status, 0);
    const bool by_us = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    EXPECT_TRUE(by_us || status == 0) << "status " << status;
    killed = killed || by_us;
  }
  return killed;
}

TEST(Faults, ARankKilledAtAnyStageLeavesARunThatResumes) {
  FileSystem& files = local_file_system();
  std::set<int64_t> resumed;
  for (const int victim : {0, 1}) {
    for (int change = 0;; ++change) {
      SCOPED_TRACE(::testing::Message() << "rank " << victim << ", change " << change);
      const testing::TempDir root;
      const Path run = root / "run";
      save_steps(files, run, 1, {1});
      if (!job_was_killed(root.path(), victim, change)) break;

      const Warnings warnings;
      const int64_t step = resumed_step(files, run);
      EXPECT_EQ(step, files.exists(run / "step-2") ? 2 : 1);
      if (files.exists(run / "incomplete-step-2")) {
        EXPECT_THAT(warnings.text(), HasSubstr("incomplete-step-2: its save never finished"));
      }
      save_steps(files, run, 1, {step + 1}, {.keep = 1});
      EXPECT_THAT(files.list(run), ElementsAre(step_path("", step + 1).string()));
      resumed.insert(step);
    }
  }
  EXPECT_THAT(resumed, ElementsAre(1, 2));
}

}  // namespace
}  // namespace shardwright::checkpoint
