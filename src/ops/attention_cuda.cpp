#include <ATen/ATen.h>
#include <ATen/native/transformers/cuda/sdp_utils.h>

#include "ops/attention.h"

namespace shardwright::ops {
namespace {

/// cuDNN builds a plan for each new shape, which takes far longer than running it. Lengths of
/// whole tiles recur; the length of a single row of data seldom does.
constexpr int64_t kRecurringLength = 128;

/// The fused kernels take any strides but the last, and load 16 bytes at a time.
bool has_aligned_heads(const at::Tensor& x) {
  const auto is_aligned = [&](int64_t elements) { return elements * x.element_size() % 16 == 0; };
  return x.stride(2) == 1 && is_aligned(x.size(2)) && is_aligned(x.stride(1)) &&
         is_aligned(x.stride(0)) && is_aligned(x.storage_offset());
}

/// How torch's own rules would see causal attention on documents of this length.
sdp::sdp_params as_causal_batch(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                int64_t length) {
  sdp::sdp_params batch{};
  batch.query = as_batch(q, length);
  batch.key = as_batch(k, length);
  batch.value = as_batch(v, length);
  batch.is_causal = true;
  batch.enable_gqa = q.size(1) != k.size(1);
  return batch;
}

at::Tensor cudnn_attention(const sdp::sdp_params& batch) {
  const bool records =
      at::GradMode::is_enabled() &&
      (batch.query.requires_grad() || batch.key.requires_grad() || batch.value.requires_grad());
  return as_tokens(std::get<0>(at::_scaled_dot_product_cudnn_attention(
      batch.query, batch.key, batch.value, /*attn_bias=*/std::nullopt,
      /*compute_log_sumexp=*/records, /*dropout_p=*/0, /*is_causal=*/true)));
}

at::Tensor flash_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const Documents& documents, int64_t window) {
  const int64_t longest = std::ranges::max(documents.lengths);
  // The kernel's window counts the tokens to either side, without the token itself.
  const auto left = window > 0 ? std::optional<int64_t>(window - 1) : std::nullopt;
  const auto right = window > 0 ? std::optional<int64_t>(0) : std::nullopt;
  return std::get<0>(at::_flash_attention_forward(
      q, k, v, documents.offsets, documents.offsets, longest, longest, /*dropout_p=*/0,
      /*is_causal=*/true, /*return_debug_mask=*/false, /*scale=*/std::nullopt, left, right));
}

}  // namespace

at::Tensor fastest_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const Documents& documents, int64_t window) {
  const bool may_fuse = q.is_cuda() && q.element_size() == 2 && has_aligned_heads(q) &&
                        has_aligned_heads(k) && has_aligned_heads(v);
  if (!may_fuse) return reference_attention(q, k, v, documents, window);

  const int64_t length = documents.lengths.front();
  if (window == 0 && length % kRecurringLength == 0 && equally_long(documents)) {
    const sdp::sdp_params batch = as_causal_batch(q, k, v, length);
    if (sdp::can_use_cudnn_attention(batch, /*debug=*/false)) return cudnn_attention(batch);
  }
  // With only one-token documents, flash attention would take its path for decoding.
  const bool has_history = std::ranges::max(documents.lengths) > 1;
  if (has_history &&
      sdp::can_use_flash_attention(as_causal_batch(q, k, v, q.size(0)), /*debug=*/false)) {
    return flash_attention(q, k, v, documents, window);
  }
  return reference_attention(q, k, v, documents, window);
}

}  // namespace shardwright::ops
