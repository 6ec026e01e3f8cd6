// Poses as FlashAttention 3's library: its operators' names and the arguments that matter here,
// among others that have defaults. torch's own flash attention does the work.

#include <ATen/ATen.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using Maybe = std::optional<Tensor>;

std::optional<int64_t> side(int64_t tokens) {
  return tokens < 0 ? std::nullopt : std::optional(tokens);
}

std::tuple<Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const Maybe& /*k_new*/, const Maybe& q_offsets,
                                   const Maybe& k_offsets, int64_t longest_q, int64_t longest_k,
                                   std::optional<double> scale, bool causal, int64_t left,
                                   int64_t right, double /*softcap*/, int64_t /*splits*/) {
  const auto results =
      at::_flash_attention_forward(q, k, v, q_offsets, k_offsets, longest_q, longest_k, 0, causal,
                                   false, scale, side(left), side(right));
  return {std::get<0>(results), std::get<1>(results)};
}

void backward(const Tensor& gradient, const Tensor& q, const Tensor& k, const Tensor& v,
              const Tensor& output, const Tensor& log_sum_exp, const Tensor& of_q,
              const Tensor& of_k, const Tensor& of_v, const Tensor& q_offsets,
              const Tensor& k_offsets, int64_t longest_q, int64_t longest_k,
              std::optional<double> scale, bool causal, int64_t left, int64_t right,
              bool /*deterministic*/) {
  const Tensor no_state = at::empty({2}, q.options().dtype(at::kUInt64));
  const auto results = at::_flash_attention_backward(
      gradient, q, k, v, output, log_sum_exp, q_offsets, k_offsets, longest_q, longest_k, 0, causal,
      no_state, no_state, scale, side(left), side(right));
  of_q.copy_(std::get<0>(results));
  of_k.copy_(std::get<1>(results));
  of_v.copy_(std::get<2>(results));
}

}  // namespace

TORCH_LIBRARY(flash_attn_3, library) {
  const std::string shared =
      "int max_seqlen_q=0, int max_seqlen_k=0, float? softmax_scale=None, bool is_causal=False, "
      "int window_size_left=-1, int window_size_right=-1";
  library.def(("fwd(Tensor q, Tensor k, Tensor v, Tensor? k_new=None, Tensor? cu_seqlens_q=None, "
               "Tensor? cu_seqlens_k=None, " +
               shared + ", float softcap=0.0, int num_splits=0) -> (Tensor, Tensor)")
                  .c_str(),
              forward);
  library.def(
      ("bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, Tensor dq, "
       "Tensor dk, Tensor dv, Tensor cu_seqlens_q, Tensor cu_seqlens_k, " +
       shared + ", bool deterministic=False) -> ()")
          .c_str(),
      backward);
}
