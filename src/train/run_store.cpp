#include "train/run_store.h"

#include "base/check.h"
#include "model/export.h"
#include "shardwright/base/log.h"
#include "shardwright/checkpoint/engine_pieces.h"
#include "shardwright/checkpoint/folder.h"

namespace shardwright {
namespace {

using nlohmann::json;

const json kDataVersions{{"shuffle", kShuffleVersion}, {"packing", kPackingVersion}};

Progress progress_in(const checkpoint::Metadata& metadata) {
  const json run = json::parse(metadata.run);
  return {metadata.step, run.value("samples", int64_t{0}), run.value("elapsed_s", 0.0)};
}

/// Each machine parses its own flags and tokenizes its own copy of the data.
void check_ranks_agree(const json& identity, const Group& ranks) {
  const json first = json::parse(ranks.broadcast_object(identity.dump()));
  json differing = json::array();
  for (const auto& item : first.items()) {
    if (identity.value(item.key(), json()) != item.value()) differing.push_back(item.key());
  }
  const std::vector<std::string> reports =
      ranks.all_gather_object(differing.empty() ? "" : differing.dump());
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    if (reports[rank].empty()) continue;
    fail<InputError>("ranks 0 and {} differ in {}: give every machine the same flags and files",
                     rank, reports[rank]);
  }
}

}  // namespace

RunStore::RunStore(const Job& job, const DeviceMesh& mesh, const Decoder& decoder,
                   const AdamW& optimizer)
    : job_(job),
      mesh_(mesh),
      decoder_(decoder),
      pieces_(checkpoint::pieces_of(decoder.engine(), &optimizer)),
      checkpointer_(mesh, job.run.saving),
      checkpoints_(job.run.out / "checkpoints") {
  // A frozen base is named in the checkpoint, not stored.
  std::erase_if(pieces_, [](const checkpoint::Piece& piece) { return !piece.has_moments(); });
  check_ranks_agree(job.run.identity, mesh.host_group());
  on_first_rank([&] { folder_.emplace(job.run); });
  checkpointer_.prepare(checkpoints_);
}

void RunStore::on_first_rank(const std::function<void()>& action) const {
  constexpr char kBadInput = 'i';
  std::string failure;
  try {
    if (mesh_.rank() == 0) action();
  } catch (const InputError& error) {
    failure = kBadInput + message_of(error);
  } catch (const IoError& error) {
    failure = ' ' + message_of(error);
  }
  failure = mesh_.host_group().broadcast_object(failure, 0, "wait for the run's folder");
  if (failure.starts_with(kBadInput)) throw InputError(failure.substr(1));
  if (!failure.empty()) throw IoError(failure.substr(1));
}

void RunStore::accept(const Path& path, const checkpoint::Metadata& metadata) const {
  const json run = json::parse(metadata.run);
  check_same_run(run.value("settings", json::object()), job_.run.identity, job_.run, path);
  if (run.value("data_versions", kDataVersions) != kDataVersions) {
    fail<InputError>(
        "{} orders its data in a way that this version does not know: upgrade shardwright",
        path.string());
  }
}

std::optional<Progress> RunStore::load() {
  const auto own = checkpointer_.load_newest(checkpoints_, pieces_,
                                             {.accept = std::bind_front(&RunStore::accept, this)});
  if (own) {
    saved_step_ = own->metadata.step;
    log_info(fmt::format("resumed from {}", own->path.string()));
    return progress_in(own->metadata);
  }
  if (job_.run.resume_from.empty()) return std::nullopt;

  const checkpoint::Loaded other = load_resume_from();
  log_info(fmt::format("loaded {}{}", job_.run.weights_only ? "the weights of " : "",
                       other.path.string()));
  Progress progress = job_.run.weights_only ? Progress() : progress_in(other.metadata);
  progress.samples = job_.run.skip_samples.value_or(progress.samples);
  return progress;
}

checkpoint::Loaded RunStore::load_resume_from() {
  const Path& source = job_.run.resume_from;
  checkpoint::LoadOptions options{.weights_only = job_.run.weights_only};
  if (!options.weights_only) options.accept = std::bind_front(&RunStore::accept, this);
  for (const Path& folder : {source / "checkpoints", source}) {
    if (auto loaded = checkpointer_.load_newest(folder, pieces_, options)) return *loaded;
  }
  return checkpointer_.load(source, pieces_, options);
}

void RunStore::begin(const Progress& start, int64_t total_steps) {
  on_first_rank([&] {
    if (saved_step_ < 0 && folder_->has_final()) {
      fail<InputError>(
          "{} holds a finished run with no checkpoint to go on from. Give another --out, with its "
          "final/ as --model.",
          job_.run.out.string());
    }
    folder_->record_settings();
    metrics_.emplace(job_.run.out / "metrics.jsonl", start.step);
    if (start.step < total_steps) folder_->set_final_aside(start.step);
  });
}

void RunStore::record(const json& step) {
  if (metrics_) metrics_->append(step);
}

checkpoint::Assets RunStore::read_assets(bool for_export) const {
  checkpoint::Assets assets;
  for (const std::string& name : local_file_system().list(job_.model.assets)) {
    assets[name] = local_file_system().read_text(job_.model.assets / name);
  }
  // transformers would take an adapter's folder with a config for a whole model.
  if (for_export && job_.model.options.lora.enabled()) assets.erase("config.json");
  return assets;
}

void RunStore::save(const Progress& progress) {
  if (std::exchange(saved_step_, progress.step) == progress.step) return;
  const json run{{"settings", job_.run.identity},
                 {"samples", progress.samples},
                 {"elapsed_s", progress.elapsed_seconds},
                 {"data_versions", kDataVersions}};
  checkpoint::State state{pieces_,
                          {.step = progress.step,
                           .optimizer = "adamw",
                           .model = job_.run.base_model.dump(),
                           .run = run.dump()}};
  if (decoder_.config().tied_head && !job_.model.options.lora.enabled()) {
    state.metadata.aliases[kHeadName] = kEmbeddingName;
  }
  on_first_rank([&] {
    metrics_->sync();  // a resume must find the lines of all steps before it
    state.assets = read_assets(/*for_export=*/false);
  });
  checkpointer_.save_step(checkpoints_, std::move(state));
}

void RunStore::export_final() {
  Path draft;
  on_first_rank([&] { draft = folder_->has_final() ? Path() : folder_->begin_final(); });
  draft = mesh_.host_group().broadcast_object(draft.string());
  if (draft.empty()) return;

  const ExportOptions options = job_.model.options.lora.enabled()
                                    ? ExportOptions{WeightSet::adapter, at::kFloat}
                                    : ExportOptions{WeightSet::base, job_.run.export_dtype};
  if (mesh_.rank() != 0) export_weights(decoder_, draft, options);
  on_first_rank([&] {
    export_weights(decoder_, draft, options);
    folder_->commit_final(read_assets(/*for_export=*/true));
  });
}

}  // namespace shardwright
