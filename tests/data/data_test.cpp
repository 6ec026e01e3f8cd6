#include "base/random.h"
#include "data/mix.h"
#include "data/sample_order.h"
#include "data/token_file.h"
#include "support/expect.h"
#include "support/temp_dir.h"

namespace shardwright::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Sequences = std::vector<std::vector<int64_t>>;

Sequences packed(const std::vector<int64_t>& lengths, const DataSettings& settings) {
  const Packing packing(lengths, settings);
  Sequences all(packing.sequences());
  for (size_t i = 0; i < all.size(); ++i)
    all[i].assign(packing.rows_of(i).begin(), packing.rows_of(i).end());
  return all;
}

/// Rows of two tokens each: row r is (2r, 2r + 1).
Path write_token_file(const Path& path, int64_t rows, const std::string& version = "1") {
  const at::Tensor offsets = at::arange(0, 2 * rows + 1, 2, at::kLong);
  const at::Tensor tokens = at::arange(2 * rows, at::kInt);
  const std::string header =
      safetensors_header({{"offsets", at::kLong, {rows + 1}}, {"tokens", at::kInt, {2 * rows}}},
                         {{"format", "shardwright-tokens"}, {"version", version}});
  const auto file = local_file_system().create(path);
  for (const auto bytes : {std::as_bytes(std::span(header)), bytes_of(offsets), bytes_of(tokens)})
    file->append(bytes);
  return path;
}

std::vector<int> first_tokens(SampleOrder& order, int64_t begin, int64_t end) {
  std::vector<int> tokens;
  for (int64_t position = begin; position < end; ++position) {
    for (const Row& row : order.at(position).rows) tokens.push_back(row.tokens[0]);
  }
  return tokens;
}

TEST(Packing, KeepsFileOrderWhenNotShuffled) {
  EXPECT_EQ(packed({3, 5, 6, 7, 2}, {.seq_len = 8, .shuffle = false}),
            (Sequences{{0, 1}, {2}, {3}, {4}}));
  EXPECT_EQ(packed({3, 5}, {.seq_len = 8, .pack = false}), (Sequences{{0}, {1}}));
}

TEST(Packing, UsesEachRowOnceAndWastesLittle) {
  std::vector<int64_t> lengths(5000);
  for (size_t i = 0; i < lengths.size(); ++i)
    lengths[i] = 2 + RandomField(1, "lengths").bits(i) % 600;
  const Sequences sequences = packed(lengths, {.seq_len = 1024});
  std::vector<int> uses(lengths.size());
  for (const auto& rows : sequences) {
    int64_t tokens = 0;
    for (const int64_t row : rows) {
      tokens += lengths[row];
      ++uses[row];
    }
    EXPECT_LE(tokens, 1024);
  }
  EXPECT_THAT(uses, ::testing::Each(1));
  EXPECT_GT(c10::sum_integers(lengths), 0.97 * 1024 * sequences.size());
}

TEST(SampleOrder, EachEpochHasEveryRowAndAnyPositionCanComeFirst) {
  const TempDir folder;
  const DataSettings settings{.seq_len = 4, .seed = 7};
  SampleOrder order(write_token_file(folder / "tokens", 9), settings);
  ASSERT_EQ(order.samples_per_epoch(), 5);
  EXPECT_EQ(order.batch_size_at(8, 3), 2);
  SampleOrder resumed(folder / "tokens", settings);
  EXPECT_THAT(first_tokens(order, 0, 5),
              ::testing::UnorderedElementsAreArray(first_tokens(resumed, 5, 10)));
  EXPECT_EQ(first_tokens(order, 5, 10), first_tokens(resumed, 5, 10));
}

// Saved runs resume by position. If this fails, raise kShuffleVersion or kPackingVersion, and keep
// the old order for the checkpoints that record it.
TEST(SampleOrder, VersionOneNeverChanges) {
  const TempDir folder;
  SampleOrder order(write_token_file(folder / "tokens", 5), {.seq_len = 4, .seed = 7});
  EXPECT_THAT(first_tokens(order, 0, 6), ElementsAre(0, 6, 8, 2, 4, 0, 6, 2, 4, 8));
}

TEST(Mix, TakesTurnsInOrderOfTime) {
  for (const std::vector<int64_t>& weights :
       Sequences{{1}, {1, 1}, {3, 1}, {2, 5, 3}, {97, 1, 1, 1, 1, 1, 1}, {7, 7, 11, 13, 1, 29}}) {
    std::vector<int64_t> taken(weights.size());
    for (int64_t position = 0; position < 400; ++position) {
      size_t next = 0;
      for (size_t s = 1; s < weights.size(); ++s) {
        if ((2 * taken[s] + 1) * weights[next] < (2 * taken[next] + 1) * weights[s]) next = s;
      }
      const Turn turn = turn_at(weights, position);
      ASSERT_EQ(turn.source, next) << position;
      ASSERT_EQ(turn.number, taken[next]++) << position;
    }
  }
}

TEST(Mix, IsExactFarIntoARun) {
  const std::vector<int64_t> weights{700'000'000'001, 299'999'999'999};
  const Turn turn = turn_at(weights, 1000 * 1'000'000'000'000);
  EXPECT_EQ(turn.source, 0);
  EXPECT_EQ(turn.number, 1000 * weights[0]);
}

Path write_mix(const TempDir& folder, const std::string& sources) {
  local_file_system().write_text(
      folder / "mix.json",
      R"({"format": "shardwright-mix", "version": 1, "sources": )" + sources + "}");
  return folder / "mix.json";
}

// Saved runs resume by position, as above.
TEST(Mix, VersionOneNeverChanges) {
  const TempDir folder;
  write_token_file(folder / "a", 5);
  const Path mix = write_mix(folder, R"([{"weight": 1, "files": [{"tokens": "a"}]},
                                         {"weight": 2, "files": [{"tokens": "a"}]}])");
  SampleOrder order(mix, {.seq_len = 2, .seed = 7});
  EXPECT_EQ(order.samples_per_epoch(), 10);
  EXPECT_THAT(first_tokens(order, 0, 12), ElementsAre(4, 0, 0, 8, 2, 2, 6, 4, 0, 2, 8, 6));
}

TEST(Mix, RefusesADamagedFile) {
  const TempDir folder;
  write_token_file(folder / "a", 5);
  for (const char* sources : {"[]", "[", R"([{"weight": 1, "files": []}])",
                              R"([{"weight": 0, "files": [{"tokens": "a"}]}])"}) {
    EXPECT_THAT(error_of([&] { open_mix(write_mix(folder, sources)); }),
                HasSubstr("cannot use the mix file"));
  }
}

TEST(TokenFile, RefusesAnotherVersion) {
  const TempDir folder;
  EXPECT_THAT(error_of([&] { TokenFile(write_token_file(folder / "tokens", 1, "2")); }),
              HasSubstr("not in a format"));
}

}  // namespace
}  // namespace shardwright::testing
