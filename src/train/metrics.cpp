#include "train/metrics.h"

#include <sstream>

namespace shardwright {
namespace {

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
                        {"peak_memory_bytes", peak_memory_bytes}};
  if (figures.targets == 0) record["skipped"] = "no targets";
  if (!std::isfinite(figures.grad_norm)) record["skipped"] = "not finite";
  if (evaluation) {
    record["eval_loss"] = evaluation->loss;
    record["eval_accuracy"] = accuracy_of(*evaluation);
  }
  return record;
}

MetricsFile::MetricsFile(const Path& path, int64_t last_step) {
  FileSystem& files = local_file_system();
  if (files.exists(path)) {
    const std::string text = files.read_text(path);
    if (const std::string kept = lines_up_to(text, last_step); kept != text) {
      const Path draft = Path(path).concat(".tmp");
      files.write_text(draft, kept);
      files.rename(draft, path);
    }
  }
  file_ = files.open_to_append(path);
}

void MetricsFile::append(const nlohmann::json& record) {
  const std::string line = record.dump() + "\n";
  file_->append(std::as_bytes(std::span(line)));
}

}  // namespace shardwright
