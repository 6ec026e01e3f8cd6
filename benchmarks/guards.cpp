// What each guard against hangs and divergence costs, on real ranks. guards.py runs it.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <nlohmann/json.hpp>

#include <iostream>

#include "comm/fake.h"
#include "comm/watchdog.h"
#include "train/process.h"
#include "train/step_watch.h"

namespace shardwright {
namespace {

constexpr int kBatches = 9;

/// The median over batches of the time of one call, on the slowest rank.
double seconds_per_call(const Group& ranks, int calls, const std::function<void()>& call) {
  std::array<double, kBatches> times{};
  for (double& seconds : times) {
    ranks.barrier();
    const double began = now_seconds();
    for (int i = 0; i < calls; ++i) call();
    seconds = (now_seconds() - began) / calls;
  }
  ranks.maximum(at::from_blob(times.data(), {kBatches}, at::kDouble), "compare the times");
  std::sort(times.begin(), times.end());
  return times[kBatches / 2];
}

/// A collective that sends nothing, with its deadline and its timing, less one with neither.
double seconds_per_wait(const Group& ranks, c10::Device device, const Label& label) {
  const Group bare(make_fake_backend(fake_world(2, device.type(), false), /*on_host=*/false));
  const Group watched = ranks.beside(bare.backend());
  const at::Tensor one = at::ones({1}, at::device(device));
  const double without = seconds_per_call(ranks, 2000, [&] { bare.all_reduce(one, label).wait(); });
  Timeline timeline(device);
  int calls = 0;
  const double with = seconds_per_call(ranks, 2000, [&] {
    watched.all_reduce(one, label).wait();
    if (++calls % 100 == 0) seconds_waited(timeline.take());
  });
  return with - without;
}

nlohmann::json measure(const DeviceMesh& mesh, int64_t parameters) {
  const Group ranks = mesh.host_group();
  const Label label = "gather model.layers.17";
  const at::Tensor flags = at::zeros({2 + parameters / 4}, at::kLong);  // at most 2 bytes each
  const at::Tensor agreed = at::zeros({4}, at::kLong);
  return {
      {"record", seconds_per_call(ranks, 2000, [&] { ranks.watchdog()->record(label); })},
      {"wait", seconds_per_wait(ranks, mesh.device(), label)},
      {"end of backward", seconds_per_call(ranks, 100, [&] { ranks.bitwise_or(flags, label); })},
      {"end of step", seconds_per_call(ranks, 100, [&] { ranks.maximum(agreed, label); })},
      {"compare the waits", seconds_per_call(ranks, 100, [&] { compare_waits(ranks, 0); })}};
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using namespace shardwright;
  if (argc != 4 || LaunchVariables::from_environment().size < 2) {
    std::cerr
        << "guards.py runs this on several ranks, as: guard_benchmark PARAMETERS --device D\n";
    return 2;
  }
  at::set_num_threads(1);
  const DeviceMesh mesh(World::join(c10::Device(argv[3]).type()));
  const nlohmann::json seconds = measure(mesh, std::stoll(argv[1]));
  if (mesh.rank() == 0) std::cout << seconds << '\n';
  mesh.host_group().barrier();
}
