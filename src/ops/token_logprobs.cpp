#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/check.h"
#include "ops/head_chunks.h"
#include "ops/kernels.h"

namespace shardwright::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct LogprobsRequest : torch::CustomClassHolder {
  Head head;  ///< the weights themselves, which are valid again in backward
  at::Tensor labels;
  ChunkOptions chunks;
  bool entropy = false;
  int64_t top_k = 0;
};

struct ChunkedLogprobs : torch::autograd::Function<ChunkedLogprobs> {
  static variable_list forward(AutogradContext* context, const at::Tensor& hidden,
                               const std::optional<at::Tensor>& /*weight*/,
                               const std::optional<at::Tensor>& /*bias*/,
                               const std::optional<at::Tensor>& /*extension*/,
                               const c10::intrusive_ptr<LogprobsRequest>& request) {
    const int64_t tokens = hidden.size(0);
    const at::TensorOptions wide = hidden.options().dtype(at::toOpMathType(hidden.scalar_type()));
    const TokenLogprobs result{at::empty({tokens}, wide),
                               at::empty({request->entropy ? tokens : 0}, wide),
                               at::empty({tokens, request->top_k}, wide.dtype(at::kLong)),
                               at::empty({tokens, request->top_k}, wide)};
    ChunkOptions chunks = request->chunks;
    chunks.needs = {};
    for_each_chunk(hidden, request->head, chunks, [&](RowRange rows, const at::Tensor& logits) {
      const auto own = [&](const at::Tensor& all) { return all.slice(0, rows.begin, rows.end); };
      if (request->entropy || request->top_k > 0) {
        const at::Tensor logs = finite_log_softmax(logits);
        if (request->entropy) own(result.entropy).copy_(at::linalg_vecdot(logs.exp(), logs).neg_());
        if (request->top_k > 0) {
          const auto [values, ids] = logs.topk(request->top_k, 1);
          own(result.top_logprobs).copy_(values);
          own(result.top_ids).copy_(ids);
        }
      }
      const RowLosses found = kernels_for(logits).cross_entropy(logits, own(request->labels), {},
                                                                /*leave_gradient=*/false);
      own(result.logprobs).copy_(found.losses.neg());
    });
    context->save_for_backward({hidden});
    context->saved_data["request"] = at::IValue::make_capsule(request);
    context->set_materialize_grads(false);
    context->mark_non_differentiable({result.top_ids, result.top_logprobs});
    return {result.logprobs, result.entropy, result.top_ids, result.top_logprobs};
  }

  // A log-probability is a cross-entropy with a weight of -1, so that kernel gives its gradient.
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto request = c10::static_intrusive_pointer_cast<LogprobsRequest>(
        context->saved_data["request"].toCapsule());
    const at::Tensor hidden = context->get_saved_variables()[0];
    const at::Tensor weights =
        gradients[0].defined() ? gradients[0].neg().contiguous()
                               : at::zeros({hidden.size(0)}, hidden.options().dtype(at::kFloat));
    const HeadGradients result = for_each_chunk(
        hidden, request->head, request->chunks, [&](RowRange rows, const at::Tensor& logits) {
          const auto own = [&](const at::Tensor& all) {
            return all.slice(0, rows.begin, rows.end);
          };
          const at::Tensor of_entropy = gradients[1].defined()
                                            ? entropy_of(logits, own(gradients[1])).gradient
                                            : at::Tensor();
          kernels_for(logits).cross_entropy(logits, own(request->labels), own(weights),
                                            /*leave_gradient=*/true);
          if (of_entropy.defined()) logits.add_(of_entropy);
        });
    return {result.hidden, result.weight, result.bias, result.extension, {}};
  }
};

}  // namespace

TokenLogprobs token_logprobs(const at::Tensor& hidden, const Head& head, const at::Tensor& labels,
                             LogprobOptions options) {
  const int64_t vocabulary = check_head("token_logprobs", hidden, head, labels, options.chunk_rows);
  check_temperature(options.temperature);
  if (options.top_k < 0 || options.top_k > vocabulary)
    fail<InputError>("top_k is {}: give 0 to the vocabulary's {}", options.top_k, vocabulary);
  if (options.chunk_rows == 0) {
    const int64_t copies = options.entropy || options.top_k > 0 ? kCopiesOfDistribution : 1;
    options.chunk_rows = head_chunk_rows(labels.numel(), copies * vocabulary, hidden.is_cpu());
  }

  const auto request = c10::make_intrusive<LogprobsRequest>();
  request->head = head;
  request->labels = labels;
  request->chunks = {.chunk_rows = options.chunk_rows,
                     .temperature = options.temperature,
                     .tuned = options.tuned,
                     .needs = HeadNeeds::of(hidden, head),
                     .may_claim_sink = true};
  request->entropy = options.entropy;
  request->top_k = options.top_k;
  const variable_list outputs = ChunkedLogprobs::apply(
      hidden, if_defined(head.weight), if_defined(head.bias), if_defined(head.extension), request);
  TokenLogprobs result{outputs[0]};
  if (options.entropy) result.entropy = outputs[1];
  if (options.top_k > 0)
    std::tie(result.top_ids, result.top_logprobs) = std::tie(outputs[2], outputs[3]);
  return result;
}

}  // namespace shardwright::ops
