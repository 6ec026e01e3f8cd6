#include "ops/context_gather.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

namespace shardwright::ops::context {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor upload(const std::vector<int64_t>& rows, at::Device device) {
  // Only a copy from pinned memory leaves the host free.
  const at::Tensor on_host =
      at::empty({std::ssize(rows)}, at::dtype(at::kLong).pinned_memory(device.is_cuda()));
  std::ranges::copy(rows, on_host.mutable_data_ptr<int64_t>());
  return on_host.to(device, at::kLong, /*non_blocking=*/device.is_cuda());
}

/// The tokens of the batch that a team attends to.
class SeenTokens {
 public:
  SeenTokens(const Share& share, int64_t window) {
    for (const Pass& pass : share.passes) {
      for (const Run& run : pass) {
        if (run.end > end()) seen_.resize(run.end);
        std::fill(seen_.begin() + run.first_key(window), seen_.begin() + run.end, true);
      }
    }
  }

  int64_t end() const { return std::ssize(seen_); }
  bool contains(int64_t token) const { return token < end() && seen_[token]; }

 private:
  std::vector<bool> seen_;
};

Suffixes suffixes_of(const Pass& pass, int64_t window, at::Device device) {
  std::vector<int64_t> queries;
  std::vector<int64_t> keys;
  for (const Run& run : pass) {
    queries.push_back(run.size());
    keys.push_back(run.end - run.first_key(window));
  }
  return {Documents(std::move(queries), device), Documents(std::move(keys), device), window};
}

std::vector<int64_t> key_rows_of(const Pass& pass, int64_t window,
                                 const std::vector<int64_t>& row_of_token) {
  std::vector<int64_t> rows;
  for (const Run& run : pass) {
    rows.insert(rows.end(), row_of_token.begin() + run.first_key(window),
                row_of_token.begin() + run.end);
  }
  return rows;
}

at::TensorOptions wide_options(const at::Tensor& x) {
  return x.options().dtype(at::toOpMathType(x.scalar_type()));
}

struct GatheredAttention : torch::autograd::Function<GatheredAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k,
                            const at::Tensor& v, const c10::intrusive_ptr<KeyGather>& gather) {
    const Attended attended = gather->forward({q, k, v});
    context->save_for_backward({q, k, v, attended.output, attended.log_sum_exp});
    context->saved_data["gather"] = at::IValue::make_capsule(gather);
    return attended.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto gather =
        c10::static_intrusive_pointer_cast<KeyGather>(context->saved_data["gather"].toCapsule());
    const variable_list saved = context->get_saved_variables();
    const Qkv result =
        gather->backward(gradients[0], {saved[0], saved[1], saved[2]}, {saved[3], saved[4]});
    return {result.q, result.k, result.v, at::Tensor()};
  }
};

}  // namespace

KeyGather::KeyGather(Route counterparts, const std::vector<Share>& shares, int team, int64_t window,
                     at::Device device)
    : route_(std::move(counterparts)) {
  plan_sends(shares, team, window, device);
  const std::vector<int64_t> row_of_token = plan_receives(shares, team, window);
  int64_t first_query = 0;
  for (const Pass& pass : shares[team].passes) {
    Suffixes suffixes = suffixes_of(pass, window, device);
    const int64_t queries = c10::sum_integers(suffixes.queries.lengths);
    calls_.push_back({std::move(suffixes), upload(key_rows_of(pass, window, row_of_token), device),
                      first_query, queries});
    first_query += queries;
  }
}

void KeyGather::plan_sends(const std::vector<Share>& shares, int team, int64_t window,
                           at::Device device) {
  const std::vector<int64_t> tokens = shares[team].tokens();
  std::vector<int64_t> rows;
  for (const Share& receiver : shares) {
    const SeenTokens seen(receiver, window);
    const int64_t before = std::ssize(rows);
    for (int64_t row = 0; row < std::ssize(tokens); ++row) {
      if (seen.contains(tokens[row])) rows.push_back(row);
    }
    route_.sent.push_back(std::ssize(rows) - before);
  }
  sent_rows_ = upload(rows, device);
}

std::vector<int64_t> KeyGather::plan_receives(const std::vector<Share>& shares, int team,
                                              int64_t window) {
  const SeenTokens seen(shares[team], window);
  std::vector<int64_t> row_of_token(seen.end());
  int64_t rows = 0;
  for (const Share& sender : shares) {
    const int64_t before = rows;
    for (const int64_t token : sender.tokens()) {
      if (seen.contains(token)) row_of_token[token] = rows++;
    }
    route_.received.push_back(rows - before);
  }
  return row_of_token;
}

at::Tensor KeyGather::Call::part(const at::Tensor& x, int64_t dim) const {
  return x.narrow(dim, first_query, queries);
}

Qkv KeyGather::Call::inputs(const at::Tensor& q, const at::Tensor& gathered) const {
  return {part(q).contiguous(), gathered.select(1, 0).index_select(0, key_rows),
          gathered.select(1, 1).index_select(0, key_rows)};
}

at::Tensor KeyGather::gather(const Qkv& inputs) const {
  return route_.carry(at::stack({inputs.k, inputs.v}, 1).index_select(0, sent_rows_));
}

at::Tensor KeyGather::sum_at_owners(const at::Tensor& gradients, int64_t own_tokens) const {
  const std::vector<at::Tensor> parts =
      route_.backward().carry(gradients).split_with_sizes(route_.sent);
  const std::vector<at::Tensor> rows = sent_rows_.split_with_sizes(route_.sent);
  at::Tensor sums = gradients.new_zeros({own_tokens, 2, gradients.size(2), gradients.size(3)});
  // A team at a time: no row comes twice in one call, so the order of the sum is fixed.
  for (size_t team = 0; team < parts.size(); ++team) sums.index_add_(0, rows[team], parts[team]);
  return sums;
}

Attended KeyGather::forward(const Qkv& inputs) const {
  const at::Tensor& q = inputs.q;
  const at::Tensor gathered = gather(inputs);
  Attended whole{q.new_empty(q.sizes()), at::empty({q.size(1), q.size(0)}, wide_options(q))};
  for (const Call& call : calls_) {
    const Attended attended = attend_suffixes(call.inputs(q, gathered), call.suffixes);
    call.part(whole.output).copy_(attended.output);
    call.part(whole.log_sum_exp, 1).copy_(attended.log_sum_exp);
  }
  return whole;
}

Qkv KeyGather::backward(const at::Tensor& gradient, const Qkv& inputs,
                        const Attended& attended) const {
  const at::Tensor& q = inputs.q;
  at::Tensor gathered = gather(inputs);
  const at::Tensor q_gradient = q.new_empty(q.sizes());
  const at::Tensor sums = at::zeros(gathered.sizes(), wide_options(q));
  for (const Call& call : calls_) {
    const Qkv part = attend_suffixes_backward(
        call.part(gradient).contiguous(), call.inputs(q, gathered),
        {call.part(attended.output), call.part(attended.log_sum_exp, 1).contiguous()},
        call.suffixes);
    call.part(q_gradient).copy_(part.q);
    sums.select(1, 0).index_add_(0, call.key_rows, part.k.to(sums.scalar_type()));
    sums.select(1, 1).index_add_(0, call.key_rows, part.v.to(sums.scalar_type()));
  }
  gathered.reset();  // Makes room for the gradients that come back.
  const at::Tensor own = sum_at_owners(sums, q.size(0)).to(q.scalar_type());
  return {q_gradient, own.select(1, 0), own.select(1, 1)};
}

at::Tensor gathered_attention(const Qkv& inputs, const c10::intrusive_ptr<KeyGather>& gather) {
  return GatheredAttention::apply(inputs.q, inputs.k, inputs.v, gather);
}

}  // namespace shardwright::ops::context
