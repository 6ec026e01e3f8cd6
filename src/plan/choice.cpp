#include "plan/choice.h"

#include "base/check.h"
#include "plan/traffic.h"
#include "shardwright/base/rows.h"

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

/// Round figures for a second's work on an H100 and on a CPU rank.
struct Rates {
  double operations;
  double memory;
  double within_host;
  double network;
  int64_t most_tokens;  ///< in a micro-batch: more gain nothing on a GPU, and spill a CPU's caches
};

constexpr Rates kGpu{500e12, 2.5e12, 300e9, 50e9, 16384};
constexpr Rates kCpu{50e9, 10e9, 1e9, 1e9, 2048};
constexpr double kUsualShareOfPeak = 0.5;
constexpr double kHostLinkRate = 40e9;
constexpr double kSelectiveCost = 1.03;
/// Collectives take processors from the kernels beside them.
constexpr double kCostOfHiddenTraffic = 0.1;
/// FP8 reads a weight for its amax, and reads and writes it for each of its two casts.
constexpr int64_t kFp8CastBytes = 8;

/// From the largest down. Each is the smallest that gives its number of micro-batches.
std::vector<int64_t> micro_batch_sizes(const Workload& work) {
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

/// Replaces each choice by one for each of the values of its `field`.
template <typename T>
void vary(std::vector<Choice>& choices, T Choice::*field, const auto& values_for) {
  for (Choice choice : std::exchange(choices, {})) {
    for (const T value : values_for(choice)) {
      choice.*field = value;
      choices.push_back(choice);
    }
  }
}

std::vector<bool> either_if(bool is_open) {
  return is_open ? std::vector{false, true} : std::vector{false};
}

/// All that the request leaves open.
std::vector<Choice> open_choices(const Workload& work, const MemoryOptions& given) {
  std::vector<Offload> offloads{Offload::none};
  if (!work.on_cpu) offloads.push_back(Offload::optimizer);
  if (!work.on_cpu && !work.cuda_graphs) offloads.push_back(Offload::all);
  std::vector recomputes{Recompute::none, Recompute::selective, Recompute::full};
  if (work.description.is_foreign) std::erase(recomputes, Recompute::selective);
  const bool may_stash = !work.on_cpu && !work.cuda_graphs && !work.description.is_foreign;
  if (may_stash && given.offload_activations.value_or(false)) recomputes = {Recompute::full};
  const auto accumulates = [&](const Choice& choice) { return work.micro_batches(choice) > 1; };
  const auto reruns = [](const Choice& choice) { return choice.recompute == Recompute::full; };

  std::vector<Choice> all(1);
  vary(all, &Choice::offload, [&](const Choice&) { return given_or(given.offload, offloads); });
  vary(all, &Choice::micro_batch,
       [&](const Choice&) { return given_or(given.micro_batch, micro_batch_sizes(work)); });
  vary(all, &Choice::recompute,
       [&](const Choice&) { return given_or(given.recompute, recomputes); });
  // CPU ranks share their memory, and one gather less is not worth a whole model on each.
  vary(all, &Choice::reshard, [&](const Choice& choice) {
    return given_or(given.reshard, work.on_cpu && !accumulates(choice) ? std::vector{true}
                                                                       : std::vector{true, false});
  });
  // Nor are fewer reductions worth all gradients on each.
  vary(all, &Choice::defer, [&](const Choice& choice) {
    const bool applies = accumulates(choice) && work.shard_ranks() > 1;
    return applies ? given_or(given.defer, either_if(!work.on_cpu)) : either_if(false);
  });
  vary(all, &Choice::keeps_fp8_casts,
       [&](const Choice& choice) { return either_if(accumulates(choice) && work.options.fp8); });
  vary(all, &Choice::offloads_activations, [&](const Choice& choice) {
    const bool applies = may_stash && reruns(choice);
    return applies ? given_or(given.offload_activations, either_if(true)) : either_if(false);
  });
  // Unasked, it only goes where full recompute is not enough.
  vary(all, &Choice::tiled_mlp, [&](const Choice& choice) {
    return given_or(given.tiled_mlp, either_if(work.description.has_dense_mlp && reruns(choice)));
  });
  return all;
}

/// Offload has never run on a GPU, so every choice without it comes first.
std::vector<Choice> fastest_first(const Workload& work, const Request& request) {
  std::vector<std::pair<double, Choice>> timed;
  for (const Choice& choice : open_choices(work, request.given))
    timed.emplace_back(estimate_seconds(work, choice), choice);
  std::ranges::stable_sort(
      timed, {}, [](const auto& entry) { return std::pair(entry.second.offloads(), entry.first); });
  std::vector<Choice> choices(timed.size());
  std::ranges::transform(timed, choices.begin(), [](const auto& entry) { return entry.second; });
  return choices;
}

Capacity needs(const Workload& work, const Memory& memory, int64_t for_saves) {
  if (work.on_cpu) return {0, memory.peak() + for_saves};
  return {memory.peak(), memory.offloaded.total() + memory.offloaded_activations + for_saves};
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
  return {choice,
          memory,
          fit,
          background,
          background ? most : least,
          work.exchanges_gradients() ? Reduction::exchange : Reduction::sum,
          work.expert_ranks()};
}

}  // namespace

double estimate_seconds(const Workload& work, const Choice& choice,
                        std::optional<double> peak_rate) {
  Rates rates = work.on_cpu ? kCpu : kGpu;
  if (peak_rate) rates.operations = kUsualShareOfPeak * *peak_rate;
  const Traffic traffic = traffic_of(work, choice);
  // Whatever its tokens, a micro-batch reads the weights twice and adds to the gradients. A gather
  // writes the weights once more.
  const int64_t micro_batches = work.micro_batches(choice);
  const int64_t gathers = choice.reshard ? 2 * micro_batches : 1;
  const bool gathers_copy = work.shard_ranks() > 1 || work.compute_bytes() != work.state_bytes();
  int64_t used = 0;
  int64_t trained = 0;
  for (const UnitSize& unit : work.units) {
    used += unit.shard() * unit.ranks;
    trained += unit.trained_shard * unit.ranks;
  }
  const int64_t moved =
      used * work.compute_bytes() * (2 * micro_batches + (gathers_copy ? 2 * gathers : 0)) +
      trained * work.state_bytes() * 2 * micro_batches +
      (work.options.fp8
           ? work.fp8_weights * kFp8CastBytes * (choice.keeps_fp8_casts ? 1 : micro_batches)
           : 0);

  const double slowing = choice.recompute == Recompute::selective ? kSelectiveCost : 1;
  const double compute = slowing * operations_of(work, choice) / rates.operations +
                         static_cast<double>(moved) / rates.memory;
  const double shards_rate =
      work.shard_ranks() <= work.ranks_on_host ? rates.within_host : rates.network;
  const double experts =
      static_cast<double>(traffic.experts) /
      (work.expert_ranks() <= work.ranks_on_host ? rates.within_host : rates.network);
  const double network =
      static_cast<double>(traffic.sent() - traffic.replicas - traffic.experts) / shards_rate +
      static_cast<double>(traffic.replicas) / rates.network;
  const double host_link =
      static_cast<double>(std::max(traffic.uploads, traffic.downloads)) / kHostLinkRate;
  return (work.on_cpu ? compute + network
                      : std::max(compute + kCostOfHiddenTraffic * network, network)) +
         host_link + experts;  // tokens travel in the middle of a layer, and hide behind little
}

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

Workload with_chosen_expert_ranks(Setup setup, const Request& request) {
  Workload given(setup);
  if (setup.options.expert_parallel > 0) return given;
  const std::vector<int> choices = given.expert_rank_choices();
  const auto outcome = [&](int count) {
    setup.options.expert_parallel = count;
    const Workload work(setup);
    const Decision decision = decide(work, request);
    const double measure = decision.fit == Fit::ample
                               ? estimate_seconds(work, decision.choice)
                               : load(decision.needed, request.capacity, kTight);
    return std::tuple(decision.fit, decision.choice.offloads(), measure);
  };
  const int best = std::ranges::min(choices, {}, outcome);
  setup.options.expert_parallel = best;
  return Workload(std::move(setup));
}

int64_t choose_replicas(Setup setup, const Request& request) {
  if (setup.on_cpu || setup.ranks_on_host == 0) return 1;
  std::optional<std::tuple<bool, double, int64_t>> best;
  const int64_t hosts = setup.ranks / setup.ranks_on_host;
  for (setup.replicas = hosts; setup.replicas > 0; --setup.replicas) {
    if (hosts % setup.replicas != 0 || setup.ranks % (setup.replicas * setup.context) != 0)
      continue;
    if (setup.ranks / setup.replicas % std::max(setup.options.expert_parallel, 1) != 0) continue;
    const Workload work = with_chosen_expert_ranks(setup, request);
    const Decision decision = decide(work, request);
    if (decision.fit != Fit::ample) continue;
    const std::tuple outcome(decision.choice.offloads(), estimate_seconds(work, decision.choice),
                             setup.replicas);
    best = std::min(best.value_or(outcome), outcome);
  }
  return best ? std::get<2>(*best) : 1;
}

std::string flags_of(const Choice& choice, const Workload& work) {
  const std::string& offload = kOffloadNames.at(static_cast<size_t>(choice.offload));
  return fmt::format(
      "{}--micro-batch {} --recompute {}{} --{}reshard-after-forward{}{}{}",
      work.description.experts > 0 ? fmt::format("--expert-parallel {} ", work.expert_ranks()) : "",
      choice.micro_batch, kRecomputeNames.at(static_cast<size_t>(choice.recompute)),
      work.on_cpu ? "" : " --offload " + offload, choice.reshard ? "" : "no-",
      choice.defer ? " --defer-reduction" : "",
      choice.offloads_activations ? " --offload-activations" : "",
      choice.tiled_mlp ? " --tiled-mlp" : "");
}

std::string in_gibibytes(int64_t bytes) {
  return fmt::format("{:.2f} GiB", static_cast<double>(bytes) / kGibibyte);
}

}  // namespace shardwright::plan
