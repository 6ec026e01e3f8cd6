#include "train/doctor.h"

#include <ATen/ATen.h>

#include "base/check.h"
#include "comm/backends.h"
#include "shardwright/base/stream.h"
#include "shardwright/comm/device_mesh.h"
#include "train/process.h"

namespace shardwright {
namespace {

constexpr int64_t kTotalElements = 1 << 22;

/// `start` must be repeatable: the first run connects, and the second is timed.
nlohmann::json try_collective(const std::string& name, const std::function<Pending()>& start,
                              const at::Tensor& result, const at::Tensor& expected) {
  double seconds = 0;
  for (int run = 0; run < 2; ++run) {
    const double began = now_seconds();
    start().wait();
    Stream::current(result.device()).record().synchronize();
    seconds = now_seconds() - began;
    if (!result.eq(expected).all().item<bool>()) fail("{} gave a wrong result", name);
  }
  return {{"name", name}, {"seconds", seconds}, {"bytes", kTotalElements * sizeof(float)}};
}

}  // namespace

nlohmann::json describe_machine() {
  return {{"gpus", at::detail::getCUDAHooks().deviceCount()},
          {"gpu_backend", device_backend_version()}};
}

nlohmann::json examine(const World& world) {
  const Group group = DeviceMesh(world).group();
  const at::TensorOptions options = at::device(world.device).dtype(at::kFloat);
  const at::Tensor ranks = at::arange(world.size, options).unsqueeze(1);
  const at::Tensor own = at::full({kTotalElements / world.size}, world.rank, options);
  const at::Tensor rows = at::empty({world.size, own.numel()}, options);
  const at::Tensor part = at::empty_like(own);

  const auto exchange = [&] {
    rows[world.rank].copy_(own);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < world.size; ++step) {
      const int peer = (world.rank + step) % world.size;
      sends.push_back({peer, own});
      receives.push_back({peer, rows[peer]});
    }
    return group.exchange(sends, receives, "exchange");
  };
  const auto gather = [&] {
    return group.all_gather({rows.fill_(-1).view(-1)}, {own}, "all-gather");
  };
  const auto scatter = [&] {
    return group.reduce_scatter({part}, {rows.fill_(world.rank).view(-1)}, "reduce-scatter");
  };
  const auto reduce = [&] { return group.all_reduce(rows.fill_(world.rank), "all-reduce"); };

  return {{"ranks", world.size},
          {"collectives",
           {try_collective("all-gather", gather, rows, ranks),
            try_collective("reduce-scatter", scatter, part, ranks.sum()),
            try_collective("all-reduce", reduce, rows, ranks.sum()),
            try_collective("send and receive", exchange, rows, ranks)}}};
}

}  // namespace shardwright
