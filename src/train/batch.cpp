#include "train/batch.h"

#include <ATen/ATen.h>

#include "base/random.h"
#include "shardwright/base/rows.h"

namespace shardwright {
namespace {

struct Token {
  int64_t id = 0;
  int64_t position = 0;
  int64_t next_label = kNoTarget;
  int64_t dropout_key = 0;
};

void append_tokens(const Sample& sample, uint64_t seed, std::vector<Token>& tokens) {
  const RandomField keys(seed, "dropout", sample.position);
  uint64_t index = 0;
  for (const Row& row : sample.rows) {
    for (int64_t i = 0; i < row.size(); ++i) {
      tokens.push_back({row.tokens[i], i, i + 1 < row.size() ? row.labels[i + 1] : kNoTarget,
                        static_cast<int64_t>(keys.bits(index++))});
    }
  }
}

/// One copy from pinned memory, which the host does not wait for.
std::vector<at::Tensor> upload(const std::vector<std::vector<int64_t>>& columns,
                               at::Device device) {
  std::vector<int64_t> sizes;
  sizes.reserve(columns.size());
  for (const auto& column : columns) sizes.push_back(std::ssize(column));
  const at::Tensor all =
      at::empty({c10::sum_integers(sizes)}, at::dtype(at::kLong).pinned_memory(!device.is_cpu()));
  auto* next = all.data_ptr<int64_t>();
  for (const auto& column : columns) next = std::copy(column.begin(), column.end(), next);
  return all.to(device, /*non_blocking=*/true).split_with_sizes(sizes);
}

/// The rows of a pass, end to end.
struct Rows {
  Rows(std::span<const Sample> samples, uint64_t seed) {
    for (const Sample& sample : samples) {
      append_tokens(sample, seed, tokens);
      for (const Row& row : sample.rows) lengths.push_back(row.size());
    }
  }

  /// With fillers of about equal length.
  void pad_to(int64_t token_count, int64_t documents) {
    for (int64_t left = documents - std::ssize(lengths); left > 0; --left) {
      lengths.push_back((token_count - std::ssize(tokens)) / left);
      tokens.resize(tokens.size() + lengths.back());
    }
  }

  std::vector<Token> tokens;
  std::vector<int64_t> lengths;
};

/// Fillers, which are the first token's, bring the targets up to `least_targets`.
Batch batch_of(const std::vector<Token>& tokens, const ops::ContextSplit& split, bool has_dropout,
               int64_t least_targets) {
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> predictors;
  std::vector<int64_t> labels;
  std::vector<int64_t> keys;
  for (const int64_t index : split.own_tokens()) {
    const Token token = index == ops::ContextSplit::kPadding ? Token() : tokens[index];
    if (token.next_label != kNoTarget) {
      predictors.push_back(std::ssize(ids));
      labels.push_back(token.next_label);
    }
    ids.push_back(token.id);
    positions.push_back(token.position);
    if (has_dropout) keys.push_back(token.dropout_key);
  }
  labels.resize(std::max(std::ssize(labels), least_targets));
  predictors.resize(labels.size());
  const std::vector<at::Tensor> columns =
      upload({ids, positions, predictors, labels, keys}, split.documents().offsets.device());
  return {split,      columns[0], columns[1],
          columns[2], columns[3], has_dropout ? columns[4] : at::Tensor()};
}

StepSize size_of(std::span<const Sample> samples) {
  StepSize size;
  for (const Sample& sample : samples) {
    for (const Row& row : sample.rows) {
      size.tokens += row.size();
      size.targets += row.targets();
      size.documents += 1;
      size.longest = std::max(size.longest, row.size());
    }
  }
  return size;
}

}  // namespace

std::span<const Sample> Share::samples_of(int64_t pass) const {
  const int64_t first = std::min(std::ssize(samples), pass * micro_batch);
  return std::span(samples).subspan(first, std::min(micro_batch, std::ssize(samples) - first));
}

StepSize Share::size() const {
  StepSize most{.passes = passes};
  for (int64_t pass = 0; pass < passes; ++pass) {
    const StepSize own = size_of(samples_of(pass));
    for (const auto kind : StepSize::kKinds) most.*kind = std::max(most.*kind, own.*kind);
  }
  return most;
}

BatchMaker::BatchMaker(Group context, const DecoderConfig& config, at::Device device,
                       std::optional<uint64_t> dropout_seed)
    : context_(std::move(context)),
      shape_{config.heads, config.kv_heads, std::ranges::max(config.windows)},
      device_(device),
      dropout_seed_(dropout_seed) {}

Batch BatchMaker::make(std::span<const Sample> samples) const {
  Rows rows(samples, dropout_seed_.value_or(0));
  if (samples.empty()) rows.pad_to(1, 1);
  return batch_of(rows.tokens, {context_, std::move(rows.lengths), shape_, device_},
                  dropout_seed_.has_value(), 0);
}

Passes BatchMaker::make_passes(const Share& share) const {
  Passes passes{.scale = 1 / static_cast<double>(share.targets)};
  for (int64_t pass = 0; pass < share.passes; ++pass)
    passes.batches.push_back(make(share.samples_of(pass)));
  return passes;
}

// Each filler document needs a token, and together they must be able to hold all the tokens.
Passes BatchMaker::make_padded_passes(const Share& share, const StepSize& room) const {
  constexpr int64_t kTokenMultiple = 64;
  const int64_t longest = std::max<int64_t>(room.longest, 2);
  const int64_t documents =
      room.documents + ceil_div(room.tokens + room.documents + kTokenMultiple, longest - 1);
  const int64_t tokens = ceil_div(room.tokens + documents, kTokenMultiple) * kTokenMultiple;
  Passes passes;
  for (int64_t pass = 0; pass < room.passes; ++pass) {
    Rows rows(share.samples_of(pass), dropout_seed_.value_or(0));
    rows.pad_to(tokens, documents);
    Batch& batch = passes.batches.emplace_back(
        batch_of(rows.tokens, {context_, std::move(rows.lengths), shape_, device_, longest},
                 dropout_seed_.has_value(), room.targets));
    batch.weights = at::zeros({room.targets}, at::device(device_).dtype(at::kFloat));
    batch.weights.narrow(0, 0, size_of(share.samples_of(pass)).targets)
        .fill_(1 / static_cast<double>(share.targets));
  }
  return passes;
}

}  // namespace shardwright
