// How waits are timed, and how those that go wrong end.

#include <nlohmann/json.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>

#include "base/chrome_trace.h"
#include "comm/mock_device.h"
#include "shard/context.h"
#include "support/expect.h"
#include "support/ranks.h"

namespace shardwright::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

/// A store behind a link that the test can cut. Requests then block, as TCPStore's do.
class CuttableStore final : public c10d::HashStore {
 public:
  c10::intrusive_ptr<Store> clone() override {
    return c10::intrusive_ptr<Store>::unsafe_reclaim_from_nonowning(this);
  }
  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    is_cut.wait(true);
    HashStore::set(key, value);
  }
  bool check(const std::vector<std::string>& keys) override {
    is_cut.wait(true);
    return HashStore::check(keys);
  }

  std::atomic<bool> is_cut = false;
};

/// Three ranks in one process, on a mock back end.
class MockRanks : public ::testing::Test {
 protected:
  void SetUp() override {
    if (world().size != 1) GTEST_SKIP() << "runs in one process";
    set_hang_handler([this](const std::string& diagnosis) {
      if (hangs++ == 0) first_hang.set_value(diagnosis);
    });
  }

  void TearDown() override {
    set_hang_handler(nullptr);
    store->is_cut = false;
    store->is_cut.notify_all();
  }

  World place_of(int rank) const {
    return {.rank = rank, .size = 3, .store = store, .timeout = timeout};
  }
  Group group_of(int rank) const { return {backend, std::make_shared<Watchdog>(place_of(rank))}; }

  std::string await_hang() {
    std::future<std::string> diagnosis = first_hang.get_future();
    return diagnosis.wait_for(60s) == std::future_status::ready ? diagnosis.get() : "(none came)";
  }

  MockDevice gpu;
  std::chrono::milliseconds timeout = 2s;
  c10::intrusive_ptr<CuttableStore> store = c10::make_intrusive<CuttableStore>();
  c10::intrusive_ptr<MockBackend> backend = c10::make_intrusive<MockBackend>(0, 3);
  std::atomic<int> hangs = 0;
  std::promise<std::string> first_hang;
};

TEST_F(MockRanks, DeviceWorkThatNeverCompletesIsDiagnosedThoughTheHostNeverWaits) {
  const std::array groups{group_of(0), group_of(2)};
  for (const Group& group : groups) group.all_reduce(gpu.tensor(), "reduce layer 4").wait();
  gpu.is_stuck = true;
  for (const Group& group : groups) {
    group.all_reduce(gpu.tensor(), "reduce layer 3").wait();
    group.all_reduce(gpu.tensor(), "reduce layer 2").wait();
  }
  const std::string diagnosis = await_hang();
  EXPECT_THAT(diagnosis, HasSubstr("in 'reduce layer 3'; ranks that never arrived: [1]"));
  EXPECT_EQ(gpu.host_waits, 0);
  while (!groups[0].watchdog()->has_failed()) std::this_thread::sleep_for(10ms);
  EXPECT_EQ(error_of<CommError>([&] { groups[0].all_reduce(gpu.tensor(), "next").wait(); }),
            diagnosis);
}

TEST_F(MockRanks, DeviceWorkThatCompletesCostsTheStoreNothing) {
  timeout = 200ms;
  const Group group = group_of(0);
  group.all_reduce(gpu.tensor(), "reduce").wait();
  std::this_thread::sleep_for(3 * timeout);
  EXPECT_FALSE(group.watchdog()->has_failed());
  EXPECT_EQ(store->getNumKeys(), 0);
}

TEST_F(MockRanks, ACallThatBlocksInTheBackEndIsDiagnosedAndAborted) {
  timeout = 400ms;
  std::promise<void> aborted;
  backend->on_call = [&, done = aborted.get_future().share()](const std::string& call) {
    if (call == "abort") return aborted.set_value();
    if (done.wait_for(60s) == std::future_status::ready) throw std::runtime_error("aborted");
  };
  EXPECT_THAT(error_of<CommError>([&] { group_of(0).all_reduce(gpu.tensor(), "gather a").wait(); }),
              HasSubstr("in 'gather a'; ranks that never arrived: [1, 2]"));
  EXPECT_EQ(hangs, 1);
}

// The store stays blocked until the test is over, so this also shows that the watchdog's end does
// not wait for it.
TEST_F(MockRanks, TheDiagnosisEndsThoughTheStoreNeverAnswers) {
  timeout = 400ms;
  backend->on_wait = [&] {
    std::this_thread::sleep_for(timeout);
    throw std::runtime_error("timed out");
  };
  const Group group = group_of(0);
  store->is_cut = true;
  EXPECT_THAT(error_of<CommError>([&] { group.all_reduce(at::ones(1), "gather a").wait(); }),
              AllOf(HasSubstr("in 'gather a'"), HasSubstr("store does not answer")));
}

TEST_F(MockRanks, ARankThatOnlyLosesAnotherRepeatsTheFirstVerdict) {
  EXPECT_EQ(StatusBoard(place_of(2)).give_verdict("the first cause"), "the first cause");
  EXPECT_EQ(StatusBoard(place_of(1)).give_verdict("a later one"), "the first cause");
  backend->on_wait = [] { throw std::runtime_error("connection closed"); };
  EXPECT_EQ(error_of<CommError>([&] { group_of(0).all_reduce(at::ones(1), "sum").wait(); }),
            "the first cause");
}

TEST_F(MockRanks, ARankThatFallsSilentInAWaitIsToldFromOneThatStillWaits) {
  std::atomic<bool> second_is_alive = false;
  StatusBoard first(place_of(1));
  StatusBoard second(place_of(2));
  first.post_wait("gather a");
  second.post_wait("gather b");
  const std::jthread beats([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(10ms)) {
      first.post_wait("gather a");
      if (second_is_alive) second.post_wait("gather b");
    }
  });
  StatusBoard own(place_of(0));
  EXPECT_THAT(own.find_absent("gather a", 200ms), HasSubstr("never arrived: [2]"));
  second_is_alive = true;
  EXPECT_EQ(own.find_absent("gather a", 200ms),
            "every rank waits, [0, 1] in 'gather a', [2] in 'gather b'");
}

TEST_F(MockRanks, OnADeviceOnlyTheComputeStreamsWaitsCountAndTheHostNeverWaits) {
  backend->on_wait = [&] { gpu.clock_ms += 250; };
  const Group group(backend);
  const Stream stream = Stream::current(gpu.device());
  Timeline timeline(gpu.device());
  timeline.keep_everything(true);

  SideWork side;
  side.launch(
      stream, stream, [&] { return group.all_reduce(gpu.tensor(), "gather a"); }, nullptr);
  side.join(stream);
  group.all_reduce(gpu.tensor(), "norm").wait();
  group.in_role({.in_background = true}).all_reduce(gpu.tensor(), "save").wait();

  const std::vector<Range> ranges = timeline.take();
  EXPECT_EQ(gpu.host_waits, 0);
  std::vector<std::string> waits;
  for (const Range& range : ranges) {
    if (range.activity == Activity::wait) waits.push_back(range.name);
  }
  EXPECT_THAT(waits, ::testing::ElementsAre("gather a", "norm"));
  EXPECT_DOUBLE_EQ(seconds_waited(ranges), 0.25);
}

TEST_F(MockRanks, RangesThatOverlapWithoutNestingGetLanesOfTheirOwn) {
  const auto at = [&](double ms) {
    gpu.clock_ms = ms;
    return Stream::current(gpu.device()).record_time();
  };
  std::vector<Range> ranges;
  ranges.push_back({Activity::forward, "inner", at(2), at(3)});
  ranges.push_back({Activity::forward, "outer", at(2), at(6)});
  ranges.push_back({Activity::backward, "across", at(5), at(7)});
  ranges.push_back({Activity::transfer, "gather a", at(2), at(6)});
  ranges.push_back({Activity::transfer, "gather b", at(3), at(4)});
  nlohmann::json events = nlohmann::json::array();
  append_trace_events(ranges, at(1), /*rank=*/0, events);

  std::map<std::string, std::array<int, 3>> slices;
  for (const auto& event : events)
    slices[event["name"]] = {event["tid"], event["ts"], event["dur"]};
  EXPECT_EQ(slices, (decltype(slices){{"forward outer", {1, 1000, 4000}},
                                      {"forward inner", {1, 1000, 1000}},
                                      {"backward across", {2, 4000, 2000}},
                                      {"gather a", {100, 1000, 4000}},
                                      {"gather b", {101, 2000, 1000}}}));
}

World hasty_world() {
  World hasty = world();
  hasty.timeout = 3s;
  flat_mesh().host_group().barrier();
  return hasty;
}

TEST(Deadline, NamesTheOperationAndTheRankThatNeverArrived) {
  if (world().size == 1) GTEST_SKIP() << "needs several ranks";
  const Group group = DeviceMesh(hasty_world()).new_host_group();
  if (world().rank != 1) {
    const std::string error = error_of<CommError>([&] { group.barrier("the meeting"); });
    EXPECT_THAT(error, AllOf(HasSubstr("'the meeting'"), HasSubstr("never arrived: [1]")));
  }
  flat_mesh().host_group().barrier();
}

TEST(Deadline, NamesARankThatNeverCameToMakeAGroup) {
  if (world().size == 1) GTEST_SKIP() << "needs several ranks";
  const DeviceMesh mesh(hasty_world());
  if (world().rank != 1) {
    EXPECT_THAT(error_of<CommError>([&] { mesh.group().all_reduce(at::ones(1), "sum").wait(); }),
                HasSubstr("never arrived: [1]"));
  }
  flat_mesh().host_group().barrier();
}

}  // namespace
}  // namespace shardwright::testing
