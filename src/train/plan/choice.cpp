#include "train/plan/choice.h"

#include "base/check.h"
#include "shardwright/base/rows.h"
#include "train/plan/traffic.h"

namespace shardwright::plan {
namespace {

constexpr double kGibibyte = 1 << 30;

/// The part of some memory that tensors may have.
struct Margin {
  double share;
  double reserved_gibibytes;  ///< for the process, or for CUDA's context and NCCL

  double of(int64_t bytes) const {
    return std::max(share * static_cast<double>(bytes) - reserved_gibibytes * kGibibyte, 1.0);
  }
};

struct Margins {
  Margin gpu;
  Margin host;
};

constexpr Margins kAmple{{0.92, 1.5}, {0.85, 0.5}};
constexpr Margins kTight{{1, 0.5}, {1, 0.25}};

/// Round figures for a second's work on an H100 and on a CPU rank. They only rank the choices.
struct Rates {
  double operations;
  double memory;
  double network;
  int64_t most_tokens;  ///< in a pass: more gain nothing on a GPU, and spill a CPU's caches
};

constexpr Rates kGpu{500e12, 2.5e12, 100e9, 16384};
constexpr Rates kCpu{50e9, 10e9, 1e9, 2048};
constexpr double kHostLinkRate = 40e9;
constexpr double kSelectiveCost = 1.03;

double estimate_seconds(const Workload& work, const Choice& choice) {
  const Rates& rates = work.on_cpu ? kCpu : kGpu;
  const Traffic traffic = traffic_of(work, choice);
  // Whatever its tokens, a pass reads the weights twice and adds to the gradients. A gather
  // writes the weights once more.
  const int64_t passes = work.passes(choice);
  const int64_t gathers = choice.reshard ? 2 * passes : 1;
  const bool gathers_copy = work.shard_ranks() > 1 || work.compute_bytes() != work.state_bytes();
  const int64_t moved =
      work.parameters * work.compute_bytes() * (2 * passes + (gathers_copy ? 2 * gathers : 0)) +
      work.trained_parameters * work.state_bytes() * 2 * passes;

  const double slowing = choice.recompute == Recompute::selective ? kSelectiveCost : 1;
  const double compute = slowing * operations_of(work, choice) / rates.operations +
                         static_cast<double>(moved) / rates.memory;
  const double network = static_cast<double>(traffic.sent()) / rates.network;
  const double host_link =
      static_cast<double>(std::max(traffic.uploads, traffic.downloads)) / kHostLinkRate;
  return (work.on_cpu ? compute + network : std::max(compute, network)) + host_link;
}

/// From the largest down. Each is the smallest that gives its number of passes.
std::vector<int64_t> micro_batches(const Workload& work) {
  const int64_t tokens = (work.on_cpu ? kCpu : kGpu).most_tokens * work.context;
  std::vector<int64_t> sizes;
  for (int64_t most = std::max<int64_t>(tokens / work.seq_len, 1); most > 0;
       most = sizes.back() - 1) {
    sizes.push_back(ceil_div(work.sequences(), ceil_div(work.sequences(), most)));
  }
  return sizes;
}

template <typename T>
std::vector<T> given_or(const std::optional<T>& given, std::vector<T> all) {
  return given ? std::vector<T>{*given} : std::move(all);
}

/// Offload has never run on a GPU, so every choice without it comes first.
std::vector<Choice> fastest_first(const Workload& work, const Request& request) {
  std::vector<Offload> offloads{Offload::none};
  if (!work.on_cpu) offloads.push_back(Offload::optimizer);
  if (!work.on_cpu && request.may_offload_all) offloads.push_back(Offload::all);
  std::vector<std::pair<double, Choice>> timed;
  for (const Offload offload : given_or(request.offload, offloads)) {
    for (const int64_t size : given_or(request.micro_batch, micro_batches(work))) {
      for (const Recompute recompute :
           given_or(request.recompute, {Recompute::none, Recompute::selective, Recompute::full})) {
        for (const bool reshard : given_or(request.reshard, {true, false})) {
          const Choice choice{size, recompute, offload, reshard};
          // CPU ranks share their memory, and one gather less is not worth a whole model on each.
          if (!request.reshard && !reshard && work.on_cpu && work.passes(choice) == 1) continue;
          timed.emplace_back(estimate_seconds(work, choice), choice);
        }
      }
    }
  }
  std::ranges::stable_sort(timed, {}, [](const auto& entry) {
    return std::pair(entry.second.offload != Offload::none, entry.first);
  });
  std::vector<Choice> choices(timed.size());
  std::ranges::transform(timed, choices.begin(), [](const auto& entry) { return entry.second; });
  return choices;
}

Capacity needs(const Workload& work, const Memory& memory, int64_t for_saves) {
  if (work.on_cpu) return {0, memory.peak() + for_saves};
  return {memory.peak(), memory.offloaded.total() + for_saves};
}

/// Up to 1 where it fits.
double load(const Capacity& needed, const Capacity& capacity, const Margins& margins) {
  return std::max(static_cast<double>(needed.gpu) / margins.gpu.of(capacity.gpu),
                  static_cast<double>(needed.host) / margins.host.of(capacity.host));
}

Decision weigh(const Workload& work, const Request& request, const Choice& choice) {
  const Memory memory = memory_of(work, choice);
  const auto fits = [&](const Capacity& needed, const Margins& margins) {
    return load(needed, request.capacity, margins) <= 1;
  };
  const Capacity most = needs(work, memory, request.saves ? memory.background_save : 0);
  const Capacity least = needs(work, memory, request.saves ? memory.blocking_save : 0);
  const Fit fit = fits(least, kAmple) ? Fit::ample : fits(least, kTight) ? Fit::tight : Fit::none;
  const bool background = most.host == least.host || fits({0, most.host}, kAmple);
  return {choice, memory, fit, background, background ? most : least};
}

}  // namespace

Decision decide(const Workload& work, const Request& request) {
  std::vector<Decision> misses;
  for (const Choice& choice : fastest_first(work, request)) {
    const Decision decision = weigh(work, request, choice);
    if (decision.fit == Fit::ample) return decision;
    misses.push_back(decision);
  }
  return std::ranges::min(misses, {}, [&](const Decision& miss) {
    return std::pair(miss.fit, load(miss.needed, request.capacity, kTight));
  });
}

std::string flags_of(const Choice& choice, const Workload& work) {
  const std::string& offload = kOffloadNames.at(static_cast<size_t>(choice.offload));
  return fmt::format("--micro-batch {} --recompute {}{} --{}reshard-after-forward",
                     choice.micro_batch, kRecomputeNames.at(static_cast<size_t>(choice.recompute)),
                     work.on_cpu ? "" : " --offload " + offload, choice.reshard ? "" : "no-");
}

std::string in_gibibytes(int64_t bytes) {
  return fmt::format("{:.2f} GiB", static_cast<double>(bytes) / kGibibyte);
}

}  // namespace shardwright::plan
