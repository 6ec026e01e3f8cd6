// The group is cut into teams of neighbouring ranks, as large as divides the KV heads. Teams divide
// the tokens, and gather each other's keys and values. Inside a team the members trade their part
// of its tokens, with all heads, for all of its tokens with a part of the heads (Ulysses).

#include "ops/context_attention.h"

#include <ATen/ATen.h>

#include <map>
#include <mutex>
#include <numeric>

#include "base/check.h"
#include "ops/context_gather.h"
#include "ops/expect_tensor.h"

namespace shardwright::ops {
namespace {

using context::KeyGather;
using context::Route;

AttentionShape checked(const AttentionShape& shape) {
  if (shape.heads < 1 || shape.kv_heads < 1 || shape.heads % shape.kv_heads != 0) {
    fail("attention: the KV heads must divide the heads, but there are {} and {}", shape.kv_heads,
         shape.heads);
  }
  return shape;
}

/// Near-equal parts of `total`, the larger first.
std::vector<int64_t> divide(int64_t total, int parts) {
  std::vector<int64_t> sizes(parts, total / parts);
  for (int64_t part = 0; part < total % parts; ++part) ++sizes[part];
  return sizes;
}

std::vector<int> ranks_from(int first, int count, int step) {
  std::vector<int> ranks(count);
  for (int index = 0; index < count; ++index) ranks[index] = first + index * step;
  return ranks;
}

}  // namespace

struct ContextSplit::Plan {
  Plan(Group ranks, std::vector<int64_t> lengths, const AttentionShape& heads, at::Device device)
      : group(std::move(ranks)),
        shape(checked(heads)),
        documents(std::move(lengths), device),
        members(static_cast<int>(std::gcd(group.size(), shape.kv_heads))),
        teams(group.size() / members),
        team(group.rank() / members),
        member(group.rank() % members),
        shares(context::deal_tokens(documents.lengths, teams, shape.window)) {
    const std::vector<int64_t> tokens = shares[team].tokens();
    member_tokens = divide(std::ssize(tokens), members);
    const auto first =
        tokens.begin() + c10::sum_integers(member_tokens.begin(), member_tokens.begin() + member);
    own_tokens.assign(first, first + real_tokens());
    if (own_tokens.empty()) own_tokens.push_back(kPadding);
  }

  int64_t real_tokens() const { return member_tokens[member]; }

  bool narrows(int64_t window) const {
    return window > 0 &&
           std::ranges::any_of(documents.lengths, [&](int64_t length) { return length > window; });
  }

  /// It names the batch, so that ranks that were given batches of different sizes can tell.
  Label label(std::string_view what) const {
    return fmt::format("attention's {} ({} tokens in {} documents)", what,
                       c10::sum_integers(documents.lengths), documents.lengths.size());
  }

  void check(const Qkv& inputs) const {
    const at::Tensor& q = inputs.q;
    if (q.dim() != 3) fail("attention: q must be [tokens, heads, head_dim], but is {}", q.sizes());
    const int64_t tokens = std::ssize(own_tokens);
    const at::TensorOptions options = q.options().device(documents.offsets.device());
    expect_tensor("attention: q", q, {tokens, shape.heads, q.size(2)}, options);
    expect_tensor("attention: k", inputs.k, {tokens, shape.kv_heads, q.size(2)}, options);
    expect_tensor("attention: v", inputs.v, inputs.k.sizes(), options);
  }

  /// The three travel as one tensor, so one message goes to each member in either direction.
  Qkv to_own_heads(const Qkv& inputs) const {
    const auto by_member = [&](const at::Tensor& x) {
      return x.unflatten(1, {members, x.size(1) / members}).transpose(0, 1);
    };
    const at::Tensor joined =
        at::cat({by_member(inputs.q), by_member(inputs.k), by_member(inputs.v)}, 2);
    const Route route{group, label("inputs"), ranks_from(team * members, members, 1),
                      std::vector(members, real_tokens()), member_tokens};
    const int64_t kv_heads = shape.kv_heads / members;
    const std::vector<at::Tensor> parts =
        exchange_rows(joined.flatten(0, 1), route)
            .split_with_sizes({shape.heads / members, kv_heads, kv_heads}, 1);
    return {parts[0], parts[1], parts[2]};
  }

  at::Tensor to_own_tokens(const at::Tensor& output) const {
    const Route route{group, label("outputs"), ranks_from(team * members, members, 1),
                      member_tokens, std::vector(members, real_tokens())};
    const at::Tensor by_member = exchange_rows(output, route);
    return by_member.unflatten(0, {members, real_tokens()}).transpose(0, 1).flatten(1, 2);
  }

  c10::intrusive_ptr<KeyGather> gather_for(int64_t window) const {
    const std::scoped_lock lock(gathers_mutex);
    c10::intrusive_ptr<KeyGather>& gather = gathers[window];
    if (!gather) {
      Route counterparts{group, label("keys and values"), ranks_from(member, teams, members)};
      gather = c10::make_intrusive<KeyGather>(std::move(counterparts), shares, team, window,
                                              documents.offsets.device());
    }
    return gather;
  }

  at::Tensor attend_as_team(const Qkv& inputs, int64_t window, AttentionBackend backend) const {
    // ops::attention may spell a window out as a mask, which grows with the square of the length.
    if (group.size() == 1 || (teams == 1 && window == 0)) {
      return ops::attention(inputs.q, inputs.k, inputs.v, documents, window, backend);
    }
    return gathered_attention(inputs, gather_for(window));
  }

  at::Tensor attend(const Qkv& inputs, int64_t window, AttentionBackend backend) const {
    if (members == 1) return attend_as_team(inputs, window, backend);
    return to_own_tokens(attend_as_team(to_own_heads(inputs), window, backend));
  }

  Group group;
  AttentionShape shape;
  Documents documents;
  int members;
  int teams;
  int team;
  int member;
  std::vector<context::Share> shares;
  std::vector<int64_t> member_tokens;
  std::vector<int64_t> own_tokens;

  /// By window, made at first use. Recomputation asks for them from autograd's threads.
  mutable std::map<int64_t, c10::intrusive_ptr<KeyGather>> gathers;
  mutable std::mutex gathers_mutex;
};

ContextSplit::ContextSplit(const Group& group, std::vector<int64_t> document_lengths,
                           AttentionShape shape, at::Device device)
    : plan_(std::make_shared<const Plan>(group, std::move(document_lengths), shape, device)) {}

const std::vector<int64_t>& ContextSplit::own_tokens() const {
  return plan_->own_tokens;
}

at::Tensor ContextSplit::attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                   int64_t window, AttentionBackend backend) const {
  plan_->check({q, k, v});
  if (!plan_->narrows(window)) window = 0;
  if (plan_->real_tokens() > 0) return plan_->attend({q, k, v}, window, backend);

  // The filler stays here, but its output depends on the exchanges, so their backward runs.
  const at::Tensor none =
      plan_->attend({q.narrow(0, 0, 0), k.narrow(0, 0, 0), v.narrow(0, 0, 0)}, window, backend);
  return at::cat({none, at::zeros_like(q)});
}

int64_t ContextSplit::attention_work(int64_t window) const {
  return plan_->shares[plan_->team].pairs(window) * (plan_->shape.heads / plan_->members);
}

}  // namespace shardwright::ops
