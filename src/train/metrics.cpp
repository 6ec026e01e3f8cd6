#include "train/metrics.h"

#include <sstream>

namespace shardwright {
namespace {

const std::string kDeferredKey = "eval_deferred";

double accuracy_of(const StepFigures& figures) {
  return figures.targets > 0
             ? static_cast<double>(figures.correct) / static_cast<double>(figures.targets)
             : 0;
}

std::string lines_up_to(const std::string& text, int64_t last_step) {
  std::string kept;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    // A job that was killed can leave half a line.
    const auto record = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (record.is_object() && record.value("step", last_step + 1) <= last_step) kept += line + "\n";
  }
  return kept;
}

}  // namespace

nlohmann::json StepRecord::to_json() const {
  nlohmann::json record{{"step", step},
                        {"loss", figures.loss},
                        {"grad_norm", figures.grad_norm},
                        {"accuracy", accuracy_of(figures)},
                        {"correct_tokens", figures.correct},
                        {"total_tokens", figures.targets},
                        {"input_tokens", figures.tokens},
                        {"lr", rates},
                        {"step_s", step_seconds},
                        {"tokens_per_s", static_cast<double>(figures.tokens) / step_seconds},
                        {"elapsed_s", elapsed_seconds},
                        {"peak_memory_bytes", peak_memory_bytes},
                        {"comm_wait_s", waits.most_seconds},
                        {"comm_wait_min_s", waits.least_seconds},
                        {"slowest_rank", waits.slowest_rank}};
  if (figures.targets == 0) record["skipped"] = "no targets";
  if (!std::isfinite(figures.grad_norm)) record["skipped"] = "not finite";
  if (evaluation_is_deferred) record[kDeferredKey] = true;
  if (evaluation) add_evaluation(record, *evaluation);
  return record;
}

nlohmann::json line_with_deferred_evaluation(const Path& path, int64_t step) {
  std::istringstream lines(local_file_system().read_text(path));
  std::string last;
  for (std::string line; std::getline(lines, line);) last = std::move(line);
  nlohmann::json record = nlohmann::json::parse(last, nullptr, /*allow_exceptions=*/false);
  if (record.contains(kDeferredKey) && record.at("step") == step) return record;
  return nullptr;
}

void add_evaluation(nlohmann::json& line, const StepFigures& evaluation) {
  line.erase(kDeferredKey);
  line["eval_loss"] = evaluation.loss;
  line["eval_accuracy"] = accuracy_of(evaluation);
}

MetricsFile::MetricsFile(const Path& path, int64_t last_step) : path_(path), last_step_(last_step) {
  FileSystem& files = local_file_system();
  if (files.exists(path)) {
    const std::string text = files.read_text(path);
    if (const std::string kept = lines_up_to(text, last_step); kept != text) rewrite(kept);
  }
  file_ = files.open_to_append(path);
}

void MetricsFile::rewrite(const std::string& text) const {
  const Path draft = Path(path_).concat(".tmp");
  local_file_system().write_text(draft, text);
  local_file_system().rename(draft, path_);
}

void MetricsFile::append(const nlohmann::json& record) {
  const std::string line = record.dump() + "\n";
  const int64_t step = record.at("step");
  if (std::exchange(last_step_, step) != step) return file_->append(std::as_bytes(std::span(line)));
  rewrite(lines_up_to(local_file_system().read_text(path_), step - 1) + line);
  file_ = local_file_system().open_to_append(path_);
}

}  // namespace shardwright
