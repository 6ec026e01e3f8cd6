#include "base/check.h"
#include "plan/choice.h"

namespace shardwright::plan {
namespace {

constexpr int64_t kMostRanks = 1 << 14;
constexpr int64_t kShortestSequence = 128;
constexpr int64_t kSuggestedLoraRank = 16;

/// Tries changes to a job, each with the best choice for it.
class Remedies {
 public:
  Remedies(const Workload& setup, const Request& request)
      : setup_(setup), request_{.saves = request.saves, .capacity = request.capacity} {}

  std::vector<std::string> find() {
    if (attempt(setup_, "")) return found_;
    try_fewer_replicas();
    if (!setup_.description.is_foreign) try_more_context();
    try_more_ranks();
    try_shorter_sequences();
    try_less_state();
    return found_;
  }

 private:
  bool attempt(Setup setup, const std::string& change) {
    setup.options.expert_parallel = 0;
    const Workload work = with_chosen_expert_ranks(std::move(setup), request_);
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
    if (setup_.options.lora.enabled()) return try_quantized(setup_, "");
    Setup narrow = setup_;
    if (std::exchange(narrow.options.state_dtype, at::kBFloat16) != at::kBFloat16) {
      attempt(narrow, "--state-dtype bf16 ");
    }
    Setup adapted = setup_;
    adapted.options.lora.rank = kSuggestedLoraRank;
    const std::string flag = fmt::format("--lora-rank {} ", kSuggestedLoraRank);
    if (!attempt(adapted, flag)) try_quantized(adapted, flag);
  }

  void try_quantized(Setup setup, const std::string& flags) {
    Quantization& format = setup.options.lora.quantization;
    if (setup.options.fp8 || setup_.description.is_stored_quantized) return;
    if (std::exchange(format, Quantization::int8) == Quantization::none)
      attempt(setup, flags + "--quantize int8 ");
    format = Quantization::nf4;
    if (setup_.options.lora.quantization != format) attempt(setup, flags + "--quantize nf4 ");
  }

  const Workload& setup_;
  Request request_;
  std::vector<std::string> found_;
};

std::string describe(const Capacity& bytes, const Workload& work) {
  if (work.on_cpu) return in_gibibytes(bytes.host);
  return fmt::format("{} on its GPU and {} on its host", in_gibibytes(bytes.gpu),
                     in_gibibytes(bytes.host));
}

}  // namespace

void check_supported(const Workload& work, const MemoryOptions& given) {
  const ModelOptions& options = work.options;
  const std::pair<bool, std::string_view> needs_native[]{
      {work.context > 1, "--context-parallel"},
      {options.fp8, "--dtype fp8"},
      {given.recompute == Recompute::selective, "--recompute selective"},
      {work.cuda_graphs, "--cuda-graphs"},
      {given.offload_activations.value_or(false), "--offload-activations"},
      {given.tiled_mlp.value_or(false), "--tiled-mlp"},
      {options.attention > ops::AttentionBackend::measure ||
           (options.attention == ops::AttentionBackend::measure && !options.tuned),
       "--attention"}};
  for (const auto& [is_asked, flag] : needs_native) {
    if (!is_asked || !work.description.is_foreign) continue;
    fail<InputError>(
        "{} needs native code, and this model's forward is transformers': leave it out", flag);
  }
  if (work.cuda_graphs && (work.description.experts > 0 || work.description.needs_whole_rows)) {
    fail<InputError>(
        "--cuda-graphs cannot record experts, the delta rule or LongRoPE, whose work depends on "
        "each batch's rows: leave it out");
  }
  if (given.tiled_mlp.value_or(false) && !work.description.has_dense_mlp)
    fail<InputError>(
        "--tiled-mlp needs a dense MLP, and this model has only experts: leave it out");
  const bool cannot_stash =
      work.cuda_graphs || given.recompute.value_or(Recompute::full) != Recompute::full;
  if (given.offload_activations.value_or(false) && cannot_stash)
    fail<InputError>(
        "--offload-activations needs --recompute full and no --cuda-graphs: change one");
  const bool quantizes = options.lora.quantization != Quantization::none;
  if (!options.lora.enabled() && (quantizes || work.description.is_stored_quantized)) {
    fail<InputError>(
        "quantized weights cannot be trained, but can be the frozen base of an adapter: give "
        "--lora-rank, or {}",
        work.description.is_stored_quantized
            ? "the unquantized model, as a teacher or a reference must be"
            : "leave out --quantize");
  }
  if (!options.fp8) return;
  if (quantizes) fail<InputError>("--quantize expands weights to bf16 or fp32: give --dtype bf16");
  if (options.sharding.compute_dtype != at::kBFloat16)
    fail<InputError>("FP8 needs bf16 as the compute dtype");
  std::map<std::string, int64_t> widths{{"hidden_size", work.description.hidden_size}};
  for (const auto& block : work.description.blocks) widths.merge(block->gemm_widths());
  for (const auto& [name, width] : widths) {
    if (width % ops::kFp8Multiple == 0) continue;
    fail<InputError>(
        "FP8 needs widths that are multiples of {}, but this model's {} is {}. Use --dtype bf16.",
        ops::kFp8Multiple, name, width);
  }
}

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
