#include "checkpoint/snapshot.h"

#include "support/devices.h"
#include "support/expect.h"

namespace shardwright::testing {
namespace {

using Snapshot = OnDevices;

// The host waits for nothing here, so on a GPU only the snapshot's own waits order the streams.
TEST_P(Snapshot, HoldsWhatWasQueuedBeforeItAndNothingAfter) {
  checkpoint::SnapshotBuffer buffer;
  const at::Tensor weight = at::zeros({5000}, GetParam());
  for (const int step : {1, 2}) {
    std::vector<at::Tensor> bytes{weight.fill_(step).view(at::kByte)};
    const auto copies = buffer.capture({&bytes});
    buffer.finish();
    weight.fill_(-1);
    for (const Event& copy : copies.done) copy.synchronize();
    EXPECT_TRUE(close(at::cat(bytes).view(weight.scalar_type()), at::full({5000}, step), 0));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Snapshot, OnDevices::all(), OnDevices::name);

}  // namespace
}  // namespace shardwright::testing
