#include <ATen/ATen.h>
#include <ATen/native/transformers/cuda/sdp_utils.h>

#include <set>

#include "base/check.h"
#include "ops/attention.h"
#include "ops/flash3.h"
#include "shardwright/base/log.h"

namespace shardwright::ops {
namespace {

/// The fused kernels take any strides but the last, and load 16 bytes at a time.
bool has_aligned_heads(const at::Tensor& x) {
  const auto is_aligned = [&](int64_t elements) { return elements * x.element_size() % 16 == 0; };
  return x.stride(2) == 1 && is_aligned(x.size(2)) && is_aligned(x.stride(1)) &&
         is_aligned(x.stride(0)) && is_aligned(x.storage_offset());
}

/// How torch's own rules would see causal attention on documents of this length.
sdp::sdp_params as_causal_batch(const Qkv& inputs, int64_t length) {
  sdp::sdp_params batch{};
  batch.query = as_batch(inputs.q, length);
  batch.key = as_batch(inputs.k, length);
  batch.value = as_batch(inputs.v, length);
  batch.is_causal = true;
  batch.enable_gqa = inputs.q.size(1) != inputs.k.size(1);
  return batch;
}

bool suits_cudnn(const AttentionCall& call) {
  return call.window == 0 && equally_long(call.documents) &&
         sdp::can_use_cudnn_attention(as_causal_batch(call.inputs, call.documents.lengths.front()),
                                      /*debug=*/false);
}

bool suits_flash(const AttentionCall& call) {
  // With only one-token documents, flash attention would take its path for decoding.
  return call.documents.longest > 1 &&
         sdp::can_use_flash_attention(as_causal_batch(call.inputs, call.inputs.q.size(0)),
                                      /*debug=*/false);
}

at::Tensor cudnn_attention(const AttentionCall& call) {
  const sdp::sdp_params batch = as_causal_batch(call.inputs, call.documents.lengths.front());
  const bool records =
      at::GradMode::is_enabled() &&
      (batch.query.requires_grad() || batch.key.requires_grad() || batch.value.requires_grad());
  return as_tokens(std::get<0>(at::_scaled_dot_product_cudnn_attention(
      batch.query, batch.key, batch.value, /*attn_bias=*/std::nullopt,
      /*compute_log_sumexp=*/records, /*dropout_p=*/0, /*is_causal=*/true)));
}

/// torch's rules do not know all that cuDNN refuses, and a refusal in backward would be too late.
/// So each new shape is tried both ways first.
bool cudnn_takes(const AttentionCall& call) {
  static std::mutex mutex;
  static std::set<std::vector<int64_t>> tried;
  const at::Tensor& q = call.inputs.q;
  {
    const std::scoped_lock lock(mutex);
    const bool is_new = tried
                            .insert({call.documents.longest, q.size(0), q.size(1), q.size(2),
                                     q.stride(0), call.inputs.k.size(1), call.inputs.v.stride(0)})
                            .second;
    if (!is_new) return true;
  }
  try {
    run_both_ways({AttentionBackend::cudnn, cudnn_attention}, call);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    // For ATen's own choice too: torch keeps the plan that failed, and crashes on its next use.
    at::globalContext().setSDPUseCuDNN(false);
    log_warning(
        fmt::format("cuDNN refused attention on {} documents of {} tokens, so the next back end "
                    "takes its place: {}",
                    call.documents.lengths.size(), call.documents.longest, message_of(error)));
    return false;
  }
}

at::Tensor flash_attention(const AttentionCall& call) {
  const auto& [inputs, documents, window] = call;
  const int64_t longest = documents.longest;
  // The kernel's window counts the tokens to either side, without the token itself.
  const auto left = window > 0 ? std::optional<int64_t>(window - 1) : std::nullopt;
  const auto right = window > 0 ? std::optional<int64_t>(0) : std::nullopt;
  return std::get<0>(at::_flash_attention_forward(
      inputs.q, inputs.k, inputs.v, documents.offsets, documents.offsets, longest, longest,
      /*dropout_p=*/0,
      /*is_causal=*/true, /*return_debug_mask=*/false, /*scale=*/std::nullopt, left, right));
}

}  // namespace

std::vector<AttentionKernel> fused_attention_kernels(const AttentionCall& call,
                                                     AttentionBackend backend) {
  const auto& [q, k, v] = call.inputs;
  const bool may_fuse = q.is_cuda() && q.element_size() == 2 && has_aligned_heads(q) &&
                        has_aligned_heads(k) && has_aligned_heads(v);
  if (!may_fuse) return {};

  std::vector<AttentionKernel> kernels;
  if ((backend == AttentionBackend::cudnn || likely_recurs(call.documents)) && suits_cudnn(call) &&
      cudnn_takes(call)) {
    kernels.push_back({AttentionBackend::cudnn, cudnn_attention});
  }
  if (suits_flash(call)) kernels.push_back({AttentionBackend::flash, flash_attention});
  const bool wants_flash3 =
      backend == AttentionBackend::flash3 || backend == AttentionBackend::measure;
  if (wants_flash3 && suits_flash3(call))
    kernels.push_back({AttentionBackend::flash3, flash3_attention});
  return kernels;
}

}  // namespace shardwright::ops
