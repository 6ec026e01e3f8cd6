#include "train/batch.h"

#include <ATen/ATen.h>

#include "base/random.h"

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

}  // namespace

BatchMaker::BatchMaker(Group context, const DecoderConfig& config, at::Device device,
                       std::optional<uint64_t> dropout_seed)
    : context_(std::move(context)),
      shape_{config.heads, config.kv_heads, std::ranges::max(config.windows)},
      device_(device),
      dropout_seed_(dropout_seed) {}

Batch BatchMaker::make(std::span<const Sample> samples) const {
  std::vector<Token> tokens;
  std::vector<int64_t> lengths;
  for (const Sample& sample : samples) {
    append_tokens(sample, dropout_seed_.value_or(0), tokens);
    for (const Row& row : sample.rows) lengths.push_back(row.size());
  }
  if (samples.empty()) {
    tokens.emplace_back();
    lengths.push_back(1);
  }
  const ops::ContextSplit split(context_, std::move(lengths), shape_, device_);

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
    if (dropout_seed_) keys.push_back(token.dropout_key);
  }
  const std::vector<at::Tensor> columns =
      upload({ids, positions, predictors, labels, keys}, device_);
  return {split,      columns[0], columns[1],
          columns[2], columns[3], dropout_seed_ ? columns[4] : at::Tensor()};
}

}  // namespace shardwright
