// When the engine communicates, what it holds, and what happens when ranks disagree.

#include "shard/twin.h"

namespace shardwright::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<Label> second_step(const ShardOptions& options) {
  Twin twin;
  add_layers(twin, {"a", "b", "c"}, options);
  twin.backward(chain_of({"a", "b", "c"}));
  twin.trace.clear();
  twin.backward(chain_of({"a", "b", "c"}));
  std::erase_if(twin.trace, [](const Label& label) { return label.ends_with("root"); });
  return twin.trace;
}

TEST(Schedule, EachGatherStartsOneUnitAhead) {
  EXPECT_THAT(
      second_step({}),
      ElementsAre("gather a", "call a", "gather b", "call b", "gather c", "call c",  //
                  "gather b", "reduce c", "gather a", "reduce b", "reduce a", "end of backward"));
}

TEST(Schedule, WithoutReshardingBackwardGathersNothing) {
  EXPECT_THAT(second_step({.reshard_after_forward = false}),
              ElementsAre("gather a", "call a", "gather b", "call b", "gather c", "call c",  //
                          "reduce c", "reduce b", "reduce a", "end of backward"));
}

TEST(Schedule, BuffersDoNotGrowWithDepthOrTime) {
  const auto bytes_after = [](int depth, int steps) {
    std::vector<std::string> names(depth);
    for (int i = 0; i < depth; ++i) names[i] = std::to_string(i);
    Twin twin;
    add_layers(twin, names);
    for (int step = 0; step < steps; ++step) twin.backward(chain_of(names));
    for (const Unit* unit : twin.engine.units()) EXPECT_FALSE(unit->is_gathered());
    return twin.engine.buffer_bytes();
  };
  EXPECT_EQ(bytes_after(12, 5), bytes_after(4, 2));
  EXPECT_EQ(bytes_after(4, 2) == 0, world().size == 1);
}

TEST(Schedule, RanksThatDivergeAreNamedWithTheirUnits) {
  if (world().size != 2) GTEST_SKIP() << "written for 2 ranks";
  for (const auto& other_order : {std::vector<std::string>{"b"}, {"b", "a"}}) {
    Twin twin{DeviceMesh(world())};
    add_layers(twin, {"a", "b"});
    const Loss loss =
        chain_of(world().rank == 0 ? std::vector<std::string>{"a", "b"} : other_order);
    EXPECT_THAT(
        error_of<CommError>([&] { loss(twin.sharded_model()).backward(); }),
        AllOf(HasSubstr("rank 0 went on to 'call a'"), HasSubstr("rank 1 went on to 'call b'")));
    EXPECT_FALSE(twin.sharded["b"]->gradient().defined());
    flat_mesh().host_group().barrier();
  }
}

}  // namespace
}  // namespace shardwright::testing
