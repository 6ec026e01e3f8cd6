#include "session/settings.h"

#include <ATen/ATen.h>

#include <numeric>

#include "base/gpu.h"
#include "comm/backends.h"
#include "comm/fake.h"
#include "models/decoder.h"
#include "models/foreign.h"
#include "models/json_fields.h"
#include "models/stored_weights.h"
#include "session/planning.h"
#include "shard/reduction.h"

namespace shardwright {
namespace {

using nlohmann::json;

const std::vector<std::string> kReductionNames{"auto", "sum", "exchange"};

/// Nothing for `auto`, unless that is among the names.
template <typename Enum>
std::optional<Enum> named(const json& name, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, name.get<std::string>());
  return found == names.end() ? std::nullopt
                              : std::optional(static_cast<Enum>(found - names.begin()));
}

std::optional<at::ScalarType> dtype_named(const json& name) {
  if (name == "auto") return std::nullopt;
  return name == "fp32" ? at::kFloat : at::kBFloat16;
}

LoraConfig lora_config(const Settings& settings) {
  LoraConfig lora;
  if (!settings.has("lora")) return lora;
  const json& given = settings.at("lora");
  given.at("rank").get_to(lora.rank);
  given.at("alpha").get_to(lora.alpha);
  given.at("dropout").get_to(lora.dropout);
  given.at("targets").get_to(lora.targets);
  given.at("use_rslora").get_to(lora.use_rslora);
  given.at("use_dora").get_to(lora.use_dora);
  given.at("rank_pattern").get_to(lora.rank_pattern);
  given.at("alpha_pattern").get_to(lora.alpha_pattern);
  given.at("train_modules").get_to(lora.train_modules);
  given.at("ties_copies").get_to(lora.ties_copies);
  given.at("trained_tokens").get_to(lora.trained_tokens);
  given.at("new_tokens").get_to(lora.new_tokens);
  lora.quantization = named<Quantization>(given.at("quantize"), {"none", "nf4", "int8"})
                          .value_or(Quantization::none);
  return lora;
}

ModelOptions model_options(const Settings& settings) {
  using Names = std::vector<std::string>;
  const bool tuned = settings.at("tune");
  const auto attention = ops::attention_backend_named(settings.get<std::string>("attention"));
  const bool measures =
      tuned && attention == ops::AttentionBackend::automatic && settings.at("device") == "cuda";
  return {.sharding = {.compute_dtype = dtype_named(settings.at("dtype")),
                       .reduce_dtype = dtype_named(settings.at("reduce_dtype")),
                       .reduction = named<Reduction>(settings.at("reduce"), kReductionNames)
                                        .value_or(Reduction::automatic)},
          .wrap_policy = {settings.maybe<Names>("sub_modules_to_wrap").value_or(Names())},
          .lora = lora_config(settings),
          .fp8 = settings.at("dtype") == "fp8",
          .state_dtype = dtype_named(settings.at("state_dtype")).value_or(at::kFloat),
          .attention = measures ? ops::AttentionBackend::measure : attention,
          .tuned = tuned,
          .frozen = settings.maybe<bool>("frozen").value_or(false),
          .expert_parallel = settings.maybe<int>("expert_parallel").value_or(0),
          .router_aux_loss = settings.at("router_aux_loss")};
}

json facts_of_native(const Settings& settings, const ModelDescription& model) {
  const Architecture architecture = Architecture::parse(settings.at("config"));
  const Rotary& rotary = architecture.rotaries.front();
  const auto* frequencies = rotary.frequencies.const_data_ptr<float>();
  json facts{
      {"rope_frequencies", std::vector(frequencies, frequencies + rotary.frequencies.numel())},
      {"rope_amplitude", rotary.amplitude}};
  if (!settings.has("weights")) return facts;
  const StoredWeights stored =
      StoredWeights::of_model(settings.path("weights"), model, architecture.files);
  stored.check_ties();
  facts["stored_dtype"] = safetensors_name(stored.dtype(model.weights.front().name));
  for (const Path& path : stored.paths()) facts["weight_files"].push_back(path.string());
  return facts;
}

}  // namespace

SessionOptions session_options(const Settings& settings) {
  return {.model = model_options(settings),
          .adapter = settings.path("adapter"),
          .adamw = {.lr = settings.maybe<double>("lr").value_or(0),
                    .beta1 = settings.at("betas").at(0),
                    .beta2 = settings.at("betas").at(1),
                    .eps = settings.at("adam_eps"),
                    .weight_decay = settings.at("weight_decay")},
          .clip = settings.at("clip"),
          .seed = settings.at("seed"),
          .memory = {.micro_batch = settings.maybe<int64_t>("micro_batch"),
                     .recompute = named<Recompute>(settings.at("recompute"), plan::kRecomputeNames),
                     .offload = named<Offload>(settings.at("offload"), plan::kOffloadNames),
                     .reshard = settings.maybe<bool>("reshard_after_forward"),
                     .defer = settings.maybe<bool>("defer_reduction"),
                     .gpu_bytes = settings.maybe<int64_t>("gpu_memory"),
                     .host_bytes = settings.maybe<int64_t>("host_memory"),
                     .shares_gpus = settings.maybe<bool>("shares_gpus").value_or(false),
                     .offload_activations = settings.maybe<bool>("offload_activations"),
                     .tiled_mlp = settings.maybe<bool>("tiled_mlp")},
          .seq_len = settings.maybe<int64_t>("longest_sequence").value_or(1),
          .global_batch = settings.maybe<int64_t>("global_batch"),
          .saves_in_background = settings.has("out"),
          .cuda_graphs = settings.at("cuda_graphs"),
          .resumes = settings.has("out"),
          .shares_prompts = settings.at("share_prompts"),
          .muon_momentum = settings.at("optimizer") == "muon"
                               ? settings.maybe<double>("muon_momentum")
                               : std::nullopt};
}

std::shared_ptr<Model> model_of(const Settings& settings) {
  if (settings.has("outline")) return std::make_shared<ForeignModel>(settings.at("outline"));
  return std::make_shared<Decoder>(
      DecoderSource{settings.at("config"), settings.path("weights"), settings.has("is_benchmark"),
                    settings.path("checkpoint"), settings.at("stored_vocab_size")});
}

ModelFiles model_files(const Settings& settings, checkpoint::Assets assets) {
  const Settings base(settings.at("base_model"));
  const at::ScalarType dtype =
      safetensors_dtype(settings.get<std::string>("stored_dtype")).value_or(at::kFloat);
  return {base.at("name"),
          base.maybe<std::string>("revision"),
          base.maybe<std::string>("hash"),
          std::move(assets),
          dtype,
          settings.at("export_dtype") == "bf16"   ? at::kBFloat16
          : settings.at("export_dtype") == "fp16" ? at::kHalf
                                                  : at::kFloat};
}

std::vector<MeshDim> mesh_dims(const Settings& settings) {
  return {{kReplicaDim, settings.maybe<int>("replicas").value_or(1)},
          {kShardDim},
          {kContextDim, settings.at("context_parallel")}};
}

DeviceMesh make_mesh(const Settings& settings, const World& world,
                     const std::shared_ptr<const Model>& model) {
  const SessionOptions options = session_options(settings);
  const SharpOptions sharp = SharpOptions::named(settings.get<std::string>("sharp"),
                                                 settings.get<std::string>("sharp_group"));
  // A conflict is named before the probe, which would fail for another reason on most machines.
  if (sharp.group == SharpGroup::shards)
    resolve_reduction(options.model.sharding.reduction, sharp.mode, false);
  std::vector<MeshDim> dims = mesh_dims(settings);
  if (chooses_replicas(settings) && !is_fake(world) && world.size > plan::ranks_on_this_host())
    dims.front().size = choose_replicas(DeviceMesh(world, dims), model, options);
  return DeviceMesh(world, dims, sharp);
}

// Those who ask for SHARP mean to shard across the switch.
bool chooses_replicas(const Settings& settings) {
  return !settings.has("replicas") && settings.at("device") == "cuda" &&
         settings.at("sharp") == "off";
}

json chosen_settings(const plan::Decision& decision) {
  const plan::Choice& choice = decision.choice;
  return {{"micro_batch", choice.micro_batch},
          {"recompute", plan::kRecomputeNames.at(static_cast<size_t>(choice.recompute))},
          {"offload", plan::kOffloadNames.at(static_cast<size_t>(choice.offload))},
          {"offload_activations", choice.offloads_activations},
          {"tiled_mlp", choice.tiled_mlp},
          {"reshard_after_forward", choice.reshard},
          {"defer_reduction", choice.defer},
          {"expert_parallel", decision.expert_ranks},
          {"reduce", kReductionNames.at(static_cast<size_t>(decision.reduction))}};
}

json check_model(const Settings& settings) try {
  const SessionOptions options = session_options(settings);
  const plan::Workload work({.model = model_of(settings),
                             .options = options.model,
                             .ranks = std::lcm(settings.get<int64_t>("context_parallel"),
                                               std::max(options.model.expert_parallel, 1)),
                             .context = settings.at("context_parallel"),
                             .cuda_graphs = options.cuda_graphs});
  plan::check_supported(work, options.memory);
  const ModelDescription& model = work.description;
  if (!options.adapter.empty()) StoredWeights::of_adapter(options.adapter, model);
  json facts{{"vocab_size", model.vocab_size},
             {"hidden_size", model.hidden_size},
             {"max_positions", model.max_positions},
             {"lora_targets", model.lora.targets},
             {"lora_unmatched", model.lora_unmatched}};
  if (model.longest_row) facts["longest_sequence"] = *model.longest_row;
  if (!model.is_foreign) facts.update(facts_of_native(settings, model));
  return facts;
} catch (const UnimplementedError& error) {
  return {{"unimplemented", error.what()}};
}

json describe_machine() {
  const c10::DeviceIndex gpus = at::detail::getCUDAHooks().deviceCount();
  const Gpu first = gpus > 0 ? describe_gpu(0) : Gpu();
  return {{"gpus", gpus},
          {"gpu_name", first.str()},
          {"gpu_lacks_bf16", first.capability > 0 && first.capability < Gpu::kFirstWithBf16},
          {"gpu_backend", device_backend_version()}};
}

}  // namespace shardwright
