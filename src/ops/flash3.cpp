#include "ops/flash3.h"

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "base/check.h"
#include "base/gpu.h"
#include "shardwright/base/log.h"

namespace shardwright::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Arguments = std::map<std::string, at::IValue>;

constexpr int64_t kWidestHead = 256;

std::optional<c10::OperatorHandle> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchema({std::string("flash_attn_3::") + name, ""});
}

/// By name: each release has more arguments, and they all have defaults.
torch::jit::Stack call_operator(const char* name, Arguments given) {
  const c10::OperatorHandle op =
      find_operator(name).value();  // NOLINT(bugprone-unchecked-optional-access)
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const auto value = given.extract(argument.name());
    stack.push_back(value ? value.mapped() : argument.default_value().value_or(at::IValue()));
  }
  if (!given.empty())
    fail("this FlashAttention 3 has no argument {} in {}", given.begin()->first, name);
  op.callBoxed(stack);
  return stack;
}

Arguments shared_arguments(const variable_list& saved, AutogradContext& context) {
  const int64_t window = context.saved_data["window"].toInt();
  return {{"q", saved[0]},
          {"k", saved[1]},
          {"v", saved[2]},
          {"cu_seqlens_q", saved[3]},
          {"cu_seqlens_k", saved[3]},
          {"max_seqlen_q", context.saved_data["longest"]},
          {"max_seqlen_k", context.saved_data["longest"]},
          {"softmax_scale", 1 / std::sqrt(static_cast<double>(saved[0].size(2)))},
          {"is_causal", true},
          {"window_size_left", window - 1},
          {"window_size_right", window > 0 ? 0 : -1}};
}

struct Flash3 : torch::autograd::Function<Flash3> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k,
                            const at::Tensor& v, const AttentionCall* call) {
    context->saved_data["window"] = call->window;
    context->saved_data["longest"] = call->documents.longest;
    variable_list saved{q, k, v, call->documents.offsets};
    Arguments arguments = shared_arguments(saved, *context);
    arguments["num_splits"] = 1;  // splitting the keys is for decoding
    const torch::jit::Stack results = call_operator("fwd", std::move(arguments));
    saved.insert(saved.end(), {results[0].toTensor(), results[1].toTensor().contiguous()});
    context->save_for_backward(saved);
    return results[0].toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto like = [](const at::Tensor& x) { return at::empty(x.sizes(), x.options()); };
    variable_list results{like(saved[0]), like(saved[1]), like(saved[2]), {}};
    Arguments arguments = shared_arguments(saved, *context);
    arguments.insert({{"dout", gradients[0].contiguous()},
                      {"out", saved[4]},
                      {"softmax_lse", saved[5]},
                      {"dq", results[0]},
                      {"dk", results[1]},
                      {"dv", results[2]}});
    call_operator("bwd", std::move(arguments));
    return results;
  }
};

}  // namespace

// It is also a Python module, whose one use of the interpreter is never called here.
void load_flash3(const std::string& library) {
  if (dlopen(library.c_str(), RTLD_LAZY) != nullptr) return;
  log_warning(fmt::format("FlashAttention 3 is installed, but does not load: {}", dlerror()));
}

bool suits_flash3(const AttentionCall& call) {
  const at::Tensor& q = call.inputs.q;
  return find_operator("fwd") && find_operator("bwd") && q.size(2) <= kWidestHead &&
         describe_gpu(q.device().index()).capability / 10 == 9;
}

at::Tensor flash3_attention(const AttentionCall& call) {
  return Flash3::apply(call.inputs.q, call.inputs.k, call.inputs.v, &call);
}

}  // namespace shardwright::ops
