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

/// A second save, in a folder of its own, during which one change to the files failed.
struct Trial {
  Path folder;
  std::string action;  ///< empty if the save made too few changes to meet the fault
  std::string fault;
  std::array<std::string, 2> errors;
};

/// Trial N fails the N-th change that `victim` makes.
std::vector<Trial> fail_each_change(FileSystem& files, int victim, bool background) {
  std::vector<Trial> trials(100);
  for (size_t i = 0; i < trials.size(); ++i) trials[i].folder = "/run" + std::to_string(i);
  run_ranks(2, [&](const DeviceMesh& mesh) {
    Trial* trial = trials.data();
    int64_t countdown = -1;
    WatchedFiles faulty(files, [&](const std::string& action, const Path& path) {
      if (mesh.rank() != victim || countdown-- != 0) return;
      trial->action = action;
      trial->fault = "cannot " + action + " " + path.string() + ": No space left on device";
      throw IoError(trial->fault);
    });
    Checkpointer checkpointer(mesh, {.background = background, .keep = 1}, faulty);
    for (int64_t change = 0; change == 0 || !trial->action.empty(); ++change) {
      trial = &trials.at(change);
      if (mesh.rank() == 0) save_steps(files, trial->folder, 1, {1});
      countdown = change;
      try {
        checkpointer.save_step(trial->folder, state_at(2, mesh));
        checkpointer.wait();
      } catch (const IoError& error) {
        trial->errors[mesh.rank()] = error.what();
      }
      // The ranks meet again, which they could not if one had left the save early.
      checkpointer.load_newest(trial->folder, state_at(99, mesh).pieces);
    }
  });
  std::erase_if(trials, [](const Trial& trial) { return trial.action.empty(); });
  return trials;
}

void check_outcome(MemoryFiles& files, const Trial& trial, const std::string& warnings) {
  SCOPED_TRACE(trial.fault);
  EXPECT_EQ(trial.errors[0], trial.errors[1]);
  if (trial.errors[0].empty()) {
    EXPECT_EQ(resumed_step(*files.after_power_cut(Spared::nothing, ""), trial.folder), 2);
    EXPECT_THAT(warnings, HasSubstr("not pruned: " + trial.fault));
  } else {
    EXPECT_THAT(trial.errors[0], HasSubstr(trial.fault));
    EXPECT_THAT(Reader(trial.folder / "step-1", files).verify(), IsEmpty());
    EXPECT_THAT(resumed_step(files, trial.folder), AnyOf(1, 2));
  }
  save_steps(files, trial.folder, 1, {3}, {.keep = 1});
  EXPECT_THAT(files.list(trial.folder), ElementsAre("step-3"));
}

TEST(Faults, AFailureOfAnyChangeReachesAllRanksAndLosesNothing) {
  for (const bool background : {true, false}) {
    std::set<std::string> actions;
    for (const int victim : {0, 1}) {
      MemoryFiles files;
      const Warnings warnings;
      for (const Trial& trial : fail_each_change(files, victim, background)) {
        check_outcome(files, trial, warnings.text());
        actions.insert(trial.action);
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
