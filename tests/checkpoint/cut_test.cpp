// The planner of who writes and reads which rows.

#include "checkpoint/cut.h"

#include <numeric>
#include <random>

#include "checkpoint/manifest.h"
#include "checkpoint/support.h"

namespace shardwright::checkpoint {
namespace {

Holding even_holding(int64_t rows, int64_t bytes_per_row, int shards, int replicas) {
  Holding tensor{"w", rows, bytes_per_row};
  for (int rank = 0; rank < shards * replicas; ++rank) {
    tensor.by_rank.push_back(shard_rows(rows, rank % shards, shards));
  }
  return tensor;
}

class RandomCuts : public ::testing::Test {
 protected:
  int pick(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }

  /// Uneven shards, each held by at least one rank, in any order.
  Holding any_holding(int ranks) {
    Holding tensor{"w", pick(0, 40), pick(0, 9)};
    std::vector<int64_t> edges{0, tensor.rows};
    const int shards = pick(1, ranks);
    for (int i = 1; i < shards; ++i) edges.push_back(pick(0, static_cast<int>(tensor.rows)));
    std::sort(edges.begin(), edges.end());
    for (int rank = 0; rank < ranks; ++rank) {
      const int shard = rank < shards ? rank : pick(0, shards - 1);
      tensor.by_rank.push_back({edges[shard], edges[shard + 1]});
    }
    std::shuffle(tensor.by_rank.begin(), tensor.by_rank.end(), random_);
    return tensor;
  }

  void check(const Holding& tensor, const Cut& cut) {
    std::vector<int64_t> writer(tensor.rows, -1);
    for (int64_t rank = 0; rank < std::ssize(tensor.by_rank); ++rank) {
      const RowRange rows = cut.rows_in(rank);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        ASSERT_TRUE(tensor.by_rank[rank].begin <= row && row < tensor.by_rank[rank].end);
        ASSERT_EQ(std::exchange(writer.at(row), rank), -1) << "written twice";
      }
    }
    ASSERT_EQ(std::count(writer.begin(), writer.end(), -1), 0) << "not written";

    const int begin = pick(0, static_cast<int>(tensor.rows));
    const RowRange wanted{begin, pick(begin, static_cast<int>(tensor.rows))};
    std::vector<int64_t> sources;
    for (const Slice& slice : cut.slices(wanted)) {
      ASSERT_EQ(slice.rows, cut.rows_in(slice.part));
      ASSERT_GT(overlap(slice.rows, wanted).size(), 0) << "a file is opened for nothing";
      sources.insert(sources.end(), overlap(slice.rows, wanted).size(), slice.part);
    }
    ASSERT_EQ(sources, std::vector(writer.begin() + wanted.begin, writer.begin() + wanted.end));
  }

 private:
  std::mt19937 random_{7};
};

TEST_F(RandomCuts, EachRowIsWrittenOnceByAHolderAndReadFromThere) {
  for (int round = 0; round < 2000; ++round) {
    SCOPED_TRACE(round);
    const int ranks = pick(1, 12);
    std::vector<Holding> tensors(pick(1, 6));
    for (Holding& tensor : tensors) tensor = any_holding(ranks);
    const std::vector<Cut> cuts = plan_cuts(tensors);
    for (size_t i = 0; i < tensors.size(); ++i) ASSERT_NO_FATAL_FAILURE(check(tensors[i], cuts[i]));
  }
}

TEST_F(RandomCuts, ReplicasWriteEqualSharesToWithinTwoRows) {
  constexpr int kWidestRow = 9;
  for (int round = 0; round < 500; ++round) {
    const int shards = pick(1, 4);
    const int replicas = pick(1, 8);
    std::vector<Holding> tensors(pick(1, 9));
    double total = 0;
    for (Holding& tensor : tensors) {
      tensor = even_holding(shards * pick(1, 200), pick(1, kWidestRow), shards, replicas);
      total += static_cast<double>(tensor.rows * tensor.bytes_per_row);
    }
    const std::vector<Cut> cuts = plan_cuts(tensors);
    for (int rank = 0; rank < shards * replicas; ++rank) {
      double bytes = 0;
      for (size_t i = 0; i < cuts.size(); ++i) {
        bytes += static_cast<double>(cuts[i].rows_in(rank).size() * tensors[i].bytes_per_row);
      }
      ASSERT_NEAR(bytes, total / (shards * replicas), 2 * kWidestRow) << "round " << round;
    }
  }
}

TEST(Cuts, GapsAndUnequalOverlapsAreNamed) {
  const auto error = [](const std::vector<RowRange>& rows) {
    return error_of([&] { plan_cuts({{"w", 6, 4, rows}}); });
  };
  EXPECT_EQ(error({{0, 2}, {3, 6}}), "no rank holds row 2 of w");
  EXPECT_EQ(error({{0, 2}, {2, 4}}), "no rank holds row 4 of w");
  EXPECT_THAT(error({{0, 6}, {3, 6}}), HasSubstr("ranks 0 and 1 hold rows of w that overlap"));
}

TEST(Cuts, TheManifestOfThousandsOfRanksIsSmall) {
  std::vector<Holding> tensors(700);
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = even_holding(i == 0 ? 128256 : 8192, 4096, /*shards=*/512, /*replicas=*/8);
  }
  const FileRecord file{.size = 1ULL << 32, .checked_bytes = 1 << 20};
  Manifest manifest{.ranks = 4096, .block_bytes = 1, .parts = {4096, {file, file}}};
  for (const Cut& cut : plan_cuts(tensors)) {
    const size_t i = manifest.tensors.size();
    manifest.tensors.push_back({{std::to_string(i), {tensors[i].rows, 1024}, {at::kFloat}}, cut});
  }
  const std::string text = format_manifest(manifest);
  EXPECT_LT(text.size(), 1 << 20);
  EXPECT_EQ(format_manifest(parse_manifest(text, "")), text);
}

}  // namespace
}  // namespace shardwright::checkpoint
