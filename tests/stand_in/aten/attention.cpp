// Flash, memory-efficient and cuDNN attention, in plain float arithmetic. Like the real kernels,
// the backward pass trusts the output and log-sum-exp that it is given.

#include <cmath>

#include "stand_in/aten/substitutes.h"

namespace stand_in {
namespace {

/// One sequence of a batch, or one document of a packed batch.
struct Sequence {
  int64_t batch;  ///< or -1 if packed
  int64_t first_query, queries, first_key, keys;
};

class Attention {
 public:
  explicit Attention(const Call& call)
      : call_(call), tokens_first_(call.schema.name().starts_with("aten::_flash")) {
    TORCH_CHECK(call["dropout_p"].toDouble() == 0, "the GPU stand-in lacks attention's dropout");
    for (const char* name : {"seqused_k", "alibi_slopes"}) {
      TORCH_CHECK(!call.tensor(name).defined(), "the GPU stand-in lacks attention's ", name);
    }
  }

  std::vector<Sequence> sequences() const {
    const at::Tensor q = call_.tensor("query"), k = call_.tensor("key");
    std::vector<Sequence> all;
    const int tokens = tokens_first_ ? 1 : 2;
    if (q.dim() == 4) {
      for (int64_t i = 0; i < q.size(0); ++i)
        all.push_back({i, 0, q.size(tokens), 0, k.size(tokens)});
      return all;
    }
    const auto qs = call_.tensor("cum_seq_q"), ks = call_.tensor("cum_seq_k");
    const int32_t *q_at = qs.const_data_ptr<int32_t>(), *k_at = ks.const_data_ptr<int32_t>();
    for (int64_t i = 0; i + 1 < qs.numel(); ++i) {
      all.push_back({-1, q_at[i], q_at[i + 1] - q_at[i], k_at[i], k_at[i + 1] - k_at[i]});
      TORCH_CHECK(
          all.back().queries <= call_["max_q"].toInt() && all.back().keys <= call_["max_k"].toInt(),
          "a document is longer than max_q or max_k");
    }
    return all;
  }

  // Views as [heads, tokens, width].
  at::Tensor of_queries(const at::Tensor& x, const Sequence& s) const {
    return heads(x, s).narrow(1, s.first_query, s.queries);
  }
  at::Tensor of_keys(const at::Tensor& x, const Sequence& s) const {
    return heads(x, s).narrow(1, s.first_key, s.keys);
  }

  /// Flash packs it as [heads, tokens], the efficient kernel pads it, and cuDNN adds a dimension.
  at::Tensor log_sum_exp(const at::Tensor& x, const Sequence& s) const {
    return (s.batch < 0 ? x : x[s.batch])
        .flatten(1)
        .narrow(1, s.first_query, s.queries)
        .unsqueeze(2);
  }

  at::Tensor queries(const char* name, const Sequence& s) const {
    return of_queries(call_.tensor(name), s).to(at::kFloat);
  }

  /// With a head for each of the query's.
  at::Tensor keys(const char* name, const Sequence& s) const {
    const at::Tensor x = of_keys(call_.tensor(name), s).to(at::kFloat);
    return x.repeat_interleave(heads(call_.tensor("query"), s).size(0) / x.size(0), 0);
  }

  double scale() const {
    return call_["scale"].toOptional<double>().value_or(1 /
                                                        std::sqrt(call_.tensor("query").size(-1)));
  }

  at::Tensor scores(const Sequence& s) const {
    const at::Tensor all = queries("query", s).matmul(keys("key", s).mT()).mul(scale());
    if (const at::Tensor bias = call_.tensor("attn_bias"); bias.defined()) {
      all.add_(bias.dim() == 4 ? bias[s.batch % bias.size(0)] : bias);
    }
    // Flash aligns its mask at the bottom right, the others at the top left.
    const bool flash = call_.schema.name().find("flash") != std::string::npos;
    const int64_t diagonal = flash ? s.keys - s.queries : 0;
    const int64_t left = call_["window_size_left"].toOptional<int64_t>().value_or(-1);
    const int64_t right = call_["is_causal"].toBool()
                              ? 0
                              : call_["window_size_right"].toOptional<int64_t>().value_or(-1);
    at::Tensor seen = all.new_ones({s.queries, s.keys}, at::kBool);
    if (right >= 0) seen = seen.tril(diagonal + right);
    if (left >= 0) seen = seen.triu(diagonal - left);
    return all.masked_fill(seen.logical_not(), -INFINITY);
  }

 private:
  at::Tensor heads(const at::Tensor& x, const Sequence& s) const {
    const at::Tensor one = s.batch < 0 ? x : x[s.batch];
    return tokens_first_ ? one.transpose(0, 1) : one;
  }

  const Call& call_;
  bool tokens_first_;
};

}  // namespace

void attention_forward(const Call& call) {
  const Attention attention(call);
  for (const Sequence& s : attention.sequences()) {
    const at::Tensor scores = attention.scores(s);
    at::Tensor total = scores.logsumexp(2, true);
    total.masked_fill_(total.isneginf(), INFINITY);  // as flash marks a query that sees no key
    attention.of_queries(call.result(0), s)
        .copy_(scores.sub(total).exp().matmul(attention.keys("value", s)));
    if (call.result(1).defined() && call.result(1).numel() > 0)
      attention.log_sum_exp(call.result(1), s).copy_(total);
  }
}

void attention_backward(const Call& call) {
  const Attention attention(call);
  const char* const gradient_name = call["grad_out"].isNone() ? "grad_out_" : "grad_out";
  for (const Sequence& s : attention.sequences()) {
    const at::Tensor gradient = attention.queries(gradient_name, s);
    const at::Tensor weights =
        attention.scores(s).sub(attention.log_sum_exp(call.tensor("logsumexp"), s)).exp();
    const at::Tensor mean = gradient.mul(attention.queries("out", s)).sum(2, true);
    const at::Tensor of_bias =
        gradient.matmul(attention.keys("value", s).mT()).sub(mean).mul(weights);
    const at::Tensor of_scores = of_bias.mul(attention.scale());
    if (call.results.size() > 3 && call.result(3).defined()) call.result(3)[s.batch].copy_(of_bias);
    const auto write_folded = [&](size_t result, const at::Tensor& x) {
      const at::Tensor place = attention.of_keys(call.result(result), s);
      place.copy_(x.unflatten(0, {place.size(0), -1}).sum(1));
    };
    attention.of_queries(call.result(0), s).copy_(of_scores.matmul(attention.keys("key", s)));
    write_folded(1, of_scores.mT().matmul(attention.queries("query", s)));
    write_folded(2, weights.mT().matmul(gradient));
  }
}

}  // namespace stand_in
