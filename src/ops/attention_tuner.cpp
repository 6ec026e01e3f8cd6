#include "ops/attention_tuner.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <limits>

#include "base/check.h"
#include "shardwright/base/log.h"
#include "shardwright/base/stream.h"

namespace shardwright::ops {
namespace {

constexpr int kRounds = 3;
/// In a row, so that the host is ahead of the device as it is in a step.
constexpr int kCallsPerRound = 4;

/// All that the kernels' times depend on.
std::vector<int64_t> kind_of(const AttentionCall& call, std::span<const AttentionKernel> kernels) {
  const at::Tensor& q = call.inputs.q;
  std::vector<int64_t> kind{q.device().index(), static_cast<int64_t>(q.scalar_type()),
                            q.size(1),          call.inputs.k.size(1),
                            q.size(2),          call.window,
                            std::ssize(kernels)};
  kind.insert(kind.end(), call.documents.lengths.begin(), call.documents.lengths.end());
  for (const AttentionKernel& kernel : kernels)
    kind.push_back(static_cast<int64_t>(kernel.backend));
  return kind;
}

}  // namespace

double AttentionTuner::time_on_stream(at::Device device, const std::function<void()>& work) {
  const Stream stream = Stream::current(device);
  const Event start = stream.record_time();
  work();
  return stream.record_time().seconds_since(start);
}

double AttentionTuner::seconds_of(const AttentionKernel& kernel, const AttentionCall& call) const {
  const at::AutoGradMode record(true);
  const auto leaf = [](const at::Tensor& x) { return x.detach().requires_grad_(); };
  const Qkv inputs{leaf(call.inputs.q), leaf(call.inputs.k), leaf(call.inputs.v)};
  const auto both_ways = [&] {
    const at::Tensor output = kernel.run({inputs, call.documents, call.window});
    torch::autograd::grad({output}, {inputs.q, inputs.k, inputs.v}, {output.detach()});
  };
  both_ways();  // builds plans and loads code
  double least = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    least = std::min(least, timer_(inputs.q.device(), [&] {
                       for (int i = 0; i < kCallsPerRound; ++i) both_ways();
                     }));
  }
  return least / kCallsPerRound;
}

size_t AttentionTuner::measure(const AttentionCall& call,
                               std::span<const AttentionKernel> kernels) const {
  std::vector<double> seconds;
  std::vector<std::string> timings;
  for (const AttentionKernel& kernel : kernels) {
    seconds.push_back(seconds_of(kernel, call));
    timings.push_back(fmt::format("{} {:.3f} ms", name_of(kernel.backend), seconds.back() * 1e3));
  }
  const size_t winner = std::ranges::min_element(seconds) - seconds.begin();
  log_info(fmt::format("attention on {} documents of up to {} tokens uses {} ({})",
                       call.documents.lengths.size(), std::ranges::max(call.documents.lengths),
                       name_of(kernels[winner].backend), fmt::join(timings, ", ")));
  return winner;
}

const AttentionKernel& AttentionTuner::fastest(const AttentionCall& call,
                                               std::span<const AttentionKernel> kernels) {
  if (kernels.size() == 1) return kernels.front();
  const std::vector<int64_t> kind = kind_of(call, kernels);
  const std::scoped_lock lock(mutex_);
  auto known = winners_.find(kind);
  if (known == winners_.end()) known = winners_.emplace(kind, measure(call, kernels)).first;
  return kernels[known->second];
}

}  // namespace shardwright::ops
