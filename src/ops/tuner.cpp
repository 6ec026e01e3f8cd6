#include "ops/tuner.h"

#include <ATen/ATen.h>

#include <bit>
#include <limits>

#include "base/check.h"
#include "base/device_graph.h"
#include "shardwright/base/log.h"
#include "shardwright/base/rows.h"
#include "shardwright/base/stream.h"

namespace shardwright::ops {
namespace {

constexpr int kRounds = 3;
/// In a row, so that the host is ahead of the device as it is in a step.
constexpr int kCallsPerRound = 4;
/// Of a result's norm: several roundings to bf16, and far less than any mistake.
constexpr double kTolerance = 1.0 / 32;

void check_results(const std::vector<at::Tensor>& results, const std::vector<at::Tensor>& trusted) {
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < trusted.size(); ++i) {
    const auto norm = trusted[i].norm().item<double>();
    const auto error = (results[i] - trusted[i]).norm().item<double>();
    if (std::isfinite(norm) && !(error <= kTolerance * norm)) {
      fail("its result is off by {:.2g} of the norm", error / norm);
    }
  }
}

}  // namespace

double Tuner::time_on_stream(at::Device device, const std::function<void()>& work) {
  const Stream stream = Stream::current(device);
  const Event start = stream.record_time();
  work();
  return stream.record_time().seconds_since(start);
}

int64_t Tuner::size_class(int64_t size) {
  const int64_t unit = std::max<int64_t>(std::bit_floor(static_cast<uint64_t>(size)) / 4, 1);
  return ceil_div(size, unit) * unit;
}

double Tuner::seconds_of(const Candidate& candidate, at::Device device) const {
  double least = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    least = std::min(least, timer_(device, [&] {
                       for (int i = 0; i < kCallsPerRound; ++i) candidate.run();
                     }));
  }
  return least / kCallsPerRound;
}

// Each candidate's first run also builds its plans and loads its code.
size_t Tuner::measure(const Contest& contest, at::Device device) const {
  const std::vector<Candidate>& candidates = contest.candidates;
  const std::vector<at::Tensor> trusted = candidates.front().run();
  std::vector<double> seconds(candidates.size(), std::numeric_limits<double>::infinity());
  std::vector<std::string> timings;
  for (size_t i = 0; i < candidates.size(); ++i) {
    try {
      if (i > 0) check_results(candidates[i].run(), trusted);
    } catch (const std::exception& error) {
      log_warning(fmt::format("{} cannot use {}: {}", contest.subject, candidates[i].name,
                              message_of(error)));
      continue;
    }
    seconds[i] = seconds_of(candidates[i], device);
    timings.push_back(fmt::format("{} {:.3f} ms", candidates[i].name, seconds[i] * 1e3));
  }
  const size_t winner = std::ranges::min_element(seconds) - seconds.begin();
  log_info(fmt::format("{} uses {} ({})", contest.subject, candidates[winner].name,
                       fmt::join(timings, ", ")));
  return winner;
}

size_t Tuner::fastest(const Kind& kind, at::Device device,
                      const std::function<Contest()>& describe) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto known = winners_.find(kind); known != winners_.end()) return known->second;
  }
  if (is_recording_graph()) return 0;
  const size_t winner = measure(describe(), device);  // unlocked: a candidate may be tuned itself
  const std::scoped_lock lock(mutex_);
  return winners_.try_emplace(kind, winner).first->second;
}

}  // namespace shardwright::ops
