// The folder of step-N checkpoints.

#include "checkpoint/support.h"
#include "support/temp_dir.h"

namespace shardwright::checkpoint {
namespace {

TEST(Folder, KeepsTheNewestAndTheMultiplesAndWhatIsNotOurs) {
  MemoryFiles files;
  for (const char* name : {"notes", "step-007", "step-3.old"}) {
    files.create_directories(Path("/run") / name);
  }
  save_steps(files, "/run", 2, {1, 4, 7, 8, 9, 10, 11}, {.keep = 2, .keep_every = 4});
  EXPECT_THAT(committed_steps("/run", files), ElementsAre(4, 8, 10, 11));
  EXPECT_EQ(files.list("/run").size(), 7);
  EXPECT_EQ(resumed_step(files, "/run"), 11);
}

TEST(Folder, ADamagedCheckpointIsNeitherCountedNorRemoved) {
  MemoryFiles files;
  save_steps(files, "/run", 1, {1, 2});
  files.remove_all("/run/step-2/model");
  files.create_directories("/run/skipped-step-2/earlier");
  const Warnings warnings;
  save_steps(files, "/run", 1, {3}, {.keep = 2});
  EXPECT_THAT(files.list("/run"),
              ElementsAre("skipped-step-2", "skipped-step-2.2", "step-1", "step-3"));
  EXPECT_THAT(warnings.text(), HasSubstr("step-2/model/part-00000.safetensors is missing"));
}

TEST(Folder, AStepThatIsNotTheNewestIsRefused) {
  MemoryFiles files;
  save_steps(files, "/run", 1, {0, 5});
  Checkpointer checkpointer(DeviceMesh({}), {.background = false, .keep = 1}, files);
  for (const int step : {3, 5}) {
    EXPECT_THAT(error_of([&] { checkpointer.save_step("/run", state_at(step)); }),
                HasSubstr("beside /run/step-5, which is not older"));
  }
  EXPECT_THAT(files.list("/run"), ElementsAre("step-0", "step-5"));
}

TEST(Folder, ASaveNeverOverwrites) {
  const testing::TempDir folder;
  Checkpointer checkpointer(DeviceMesh({}), {.background = false});
  std::filesystem::create_directory(folder / "empty");
  checkpointer.save(folder / "empty/", state_at(1));
  local_file_system().write_text(folder / "file", "");
  for (const Path& path : {folder / "empty", folder / "file", folder.path()}) {
    EXPECT_THAT(error_of([&] { checkpointer.save(path, state_at(2)); }),
                HasSubstr("already exists"));
  }
  EXPECT_EQ(Reader(folder / "empty").metadata().step, 1);
  EXPECT_THAT(error_of([&] { Reader(folder / "absent").path(); }), HasSubstr("no such folder"));
  EXPECT_EQ(resumed_step(local_file_system(), folder / "absent"), -1);
}

TEST(Folder, RanksThatDoNotShareItAreTold) {
  std::array<MemoryFiles, 2> disks;
  save_steps(disks[0], "/run", 1, {1});
  disks[1].create_directories("/run/incomplete-step-2/model");
  run_ranks(2, [&](const DeviceMesh& mesh) {
    Checkpointer checkpointer(mesh, {.background = false}, disks[mesh.rank()]);
    const State state = state_at(2, mesh);
    const auto not_shared = HasSubstr("rank 1: this rank does not see the files that rank 0 has");
    EXPECT_THAT(error_of([&] { checkpointer.prepare("/run"); }), not_shared);
    EXPECT_THAT(error_of([&] { checkpointer.save_step("/run", state); }), not_shared);
    EXPECT_THAT(error_of([&] { checkpointer.load_newest("/run", state.pieces); }), not_shared);
  });
  EXPECT_THAT(disks[0].list("/run"), ElementsAre("step-1"));
}

}  // namespace
}  // namespace shardwright::checkpoint
