#include <ATen/ATen.h>
#include <ATen/native/transformers/cuda/sdp_utils.h>

#include <cmath>
#include <limits>

#include "ops/attention.h"
#include "ops/context_kernels.h"

namespace shardwright::ops::context {
namespace {

/// Both kernels load a head this many elements at a time.
constexpr int64_t kHeadAlignment = 8;
/// The memory-efficient kernel reads the log-sum-exp in blocks of this many queries.
constexpr int64_t kQueryBlock = 32;

bool suits_flash(const Qkv& inputs) {
  if (!inputs.q.is_cuda() || inputs.q.size(2) % kHeadAlignment != 0) return false;
  // Not marked causal: torch would take that to mean aligned at the top left, which flash is not.
  sdp::sdp_params batch{};
  batch.query = as_batch(inputs.q, inputs.q.size(0));
  batch.key = as_batch(inputs.k, inputs.k.size(0));
  batch.value = as_batch(inputs.v, inputs.v.size(0));
  batch.enable_gqa = inputs.q.size(1) != inputs.k.size(1);
  return inputs.q.element_size() == 2 && sdp::can_use_flash_attention(batch, /*debug=*/false);
}

struct FlashBounds {
  explicit FlashBounds(const Suffixes& suffixes)
      // Told of only one query, flash would take its path for decoding, and reorder the heads.
      : queries(std::max<int64_t>(2, std::ranges::max(suffixes.queries.lengths))),
        keys(std::max(queries, std::ranges::max(suffixes.keys.lengths))) {
    if (suffixes.window <= 0) return;
    left = suffixes.window - 1;
    right = 0;
  }

  int64_t queries;
  int64_t keys;
  /// The window counts the tokens to either side, without the token itself.
  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

Attended flash_forward(const Qkv& inputs, const Suffixes& suffixes) {
  const FlashBounds bounds(suffixes);
  const auto results = at::_flash_attention_forward(
      inputs.q, inputs.k, inputs.v, suffixes.queries.offsets, suffixes.keys.offsets, bounds.queries,
      bounds.keys, /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false,
      /*scale=*/std::nullopt, bounds.left, bounds.right);
  return {std::get<0>(results), std::get<1>(results)};
}

Qkv flash_backward(const at::Tensor& gradient, const Qkv& inputs, const Attended& attended,
                   const Suffixes& suffixes) {
  const FlashBounds bounds(suffixes);
  const at::Tensor no_random_state = at::empty({2}, gradient.options().dtype(at::kUInt64));
  const auto [q, k, v] = at::_flash_attention_backward(
      gradient, inputs.q, inputs.k, inputs.v, attended.output, attended.log_sum_exp,
      suffixes.queries.offsets, suffixes.keys.offsets, bounds.queries, bounds.keys, /*dropout_p=*/0,
      /*is_causal=*/true, no_random_state, no_random_state, /*scale=*/std::nullopt, bounds.left,
      bounds.right);
  return {q, k, v};
}

at::Tensor pad_last_dim(const at::Tensor& x, int64_t multiple, double value) {
  const int64_t missing = (multiple - x.size(-1) % multiple) % multiple;
  return at::constant_pad_nd(x, {0, missing}, value).contiguous();
}

/// The memory-efficient kernel takes neither grouped nor unaligned heads.
at::Tensor widen(const at::Tensor& x, const at::Tensor& q) {
  const at::Tensor ungrouped = x.unsqueeze(2).expand({-1, -1, q.size(1) / x.size(1), -1});
  return as_batch(pad_last_dim(ungrouped.flatten(1, 2), kHeadAlignment, 0), x.size(0));
}

/// The gradient of `widen`.
at::Tensor fold(const at::Tensor& batch, const at::Tensor& x) {
  return as_tokens(batch).narrow(2, 0, x.size(2)).unflatten(1, {x.size(1), -1}).sum(2);
}

double scale_of(const at::Tensor& q) {
  return 1 / std::sqrt(static_cast<double>(q.size(2)));
}

Attended efficient_forward(const Qkv& inputs, bool causal) {
  const at::Tensor& q = inputs.q;
  const auto results = at::_scaled_dot_product_efficient_attention(
      widen(q, q), widen(inputs.k, q), widen(inputs.v, q), /*attn_bias=*/std::nullopt,
      /*compute_log_sumexp=*/true, /*dropout_p=*/0, causal, scale_of(q));
  return {as_tokens(std::get<0>(results)).narrow(2, 0, q.size(2)),
          std::get<1>(results)[0].narrow(1, 0, q.size(0))};
}

Qkv efficient_backward(const at::Tensor& gradient, const Qkv& inputs, const Attended& attended,
                       bool causal) {
  const at::Tensor& q = inputs.q;
  const at::Tensor log_sum_exp =
      pad_last_dim(attended.log_sum_exp, kQueryBlock, std::numeric_limits<double>::infinity());
  const at::Tensor no_random_state = at::empty({}, at::kLong);
  const auto results = at::_scaled_dot_product_efficient_attention_backward(
      widen(gradient, q), widen(q, q), widen(inputs.k, q), widen(inputs.v, q),
      /*attn_bias=*/at::Tensor(), widen(attended.output, q), log_sum_exp.unsqueeze(0),
      no_random_state, no_random_state, /*dropout_p=*/0,
      /*grad_input_mask=*/{true, true, true, false}, causal, scale_of(q));
  return {fold(std::get<0>(results), q), fold(std::get<1>(results), inputs.k),
          fold(std::get<2>(results), inputs.v)};
}

TileKernel tile_kernel(const Qkv& inputs) {
  return inputs.q.is_cuda() ? TileKernel{efficient_forward, efficient_backward} : kCpuTileKernel;
}

}  // namespace

Attended attend_suffixes(const Qkv& inputs, const Suffixes& suffixes) {
  if (suits_flash(inputs)) return flash_forward(inputs, suffixes);
  return attend_in_tiles(tile_kernel(inputs), inputs, suffixes);
}

Qkv attend_suffixes_backward(const at::Tensor& gradient, const Qkv& inputs,
                             const Attended& attended, const Suffixes& suffixes) {
  if (suits_flash(inputs)) return flash_backward(gradient, inputs, attended, suffixes);
  return attend_in_tiles_backward(tile_kernel(inputs), gradient, inputs, attended, suffixes);
}

}  // namespace shardwright::ops::context
