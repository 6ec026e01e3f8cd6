#include "base/check.h"
#include "train/plan/choice.h"

namespace shardwright::plan {
namespace {

constexpr int64_t kMostRanks = 1 << 14;
constexpr int64_t kShortestSequence = 128;
constexpr int64_t kSuggestedLoraRank = 16;

/// Tries changes to a job, each with the best choice for it.
class Remedies {
 public:
  Remedies(const Setup& setup, const Request& request)
      : setup_(setup),
        request_{.may_offload_all = request.may_offload_all,
                 .saves = request.saves,
                 .capacity = request.capacity} {}

  std::vector<std::string> find() {
    if (attempt(setup_, "")) return found_;
    try_fewer_replicas();
    try_more_context();
    try_more_ranks();
    try_shorter_sequences();
    try_less_state();
    return found_;
  }

 private:
  bool attempt(Setup setup, const std::string& change) {
    const Workload work(std::move(setup));
    const Decision decision = decide(work, request_);
    if (decision.fit == Fit::ample) found_.push_back(change + flags_of(decision.choice, work));
    return decision.fit == Fit::ample;
  }

  void try_fewer_replicas() {
    Setup setup = setup_;
    if (std::exchange(setup.replicas, 1) > 1) attempt(setup, "--replicas 1 ");
  }

  void try_more_context() {
    for (Setup setup = setup_; setup.ranks % (setup.replicas * (setup.context *= 2)) == 0;) {
      if (attempt(setup, fmt::format("--context-parallel {} ", setup.context))) return;
    }
  }

  void try_more_ranks() {
    for (Setup setup = setup_; (setup.ranks *= 2) <= kMostRanks;) {
      if (attempt(setup, fmt::format("{} ranks with as much memory each, and ", setup.ranks)))
        return;
    }
  }

  void try_shorter_sequences() {
    for (Setup setup = setup_; (setup.seq_len /= 2) >= kShortestSequence;) {
      if (attempt(setup, fmt::format("--seq-len {} ", setup.seq_len))) return;
    }
  }

  void try_less_state() {
    if (setup_.options.lora.enabled()) return;
    Setup narrow = setup_;
    if (std::exchange(narrow.options.state_dtype, at::kBFloat16) != at::kBFloat16) {
      attempt(narrow, "--state-dtype bf16 ");
    }
    Setup adapted = setup_;
    adapted.options.lora.rank = kSuggestedLoraRank;
    attempt(adapted, fmt::format("--lora-rank {} ", kSuggestedLoraRank));
  }

  const Setup& setup_;
  Request request_;
  std::vector<std::string> found_;
};

std::string describe(const Capacity& bytes, const Workload& work) {
  if (work.on_cpu) return in_gibibytes(bytes.host);
  return fmt::format("{} on its GPU and {} on its host", in_gibibytes(bytes.gpu),
                     in_gibibytes(bytes.host));
}

}  // namespace

std::string explain_refusal(const Workload& work, const Request& request) {
  const Decision closest = decide(work, request);
  const std::vector<std::string> remedies = Remedies(work, request).find();
  return fmt::format(
      "the job does not fit in memory. With {} a rank's tensors need {}, and it has {} for them "
      "and for its process. {}{}\nIf there is more memory, state it with {}--host-memory.",
      flags_of(closest.choice, work), describe(closest.needed, work),
      describe(request.capacity, work),
      remedies.empty() ? "No one change would make it fit." : "It would fit with:\n  ",
      fmt::join(remedies, "\n  "), work.on_cpu ? "" : "--gpu-memory or ");
}

}  // namespace shardwright::plan
