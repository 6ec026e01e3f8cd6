#include "ops/context_route.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

namespace shardwright::ops::context {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct SavedRoute : torch::CustomClassHolder {
  explicit SavedRoute(Route saved) : route(std::move(saved)) {}

  Route route;
};

struct ExchangeRows : torch::autograd::Function<ExchangeRows> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows, const Route& route) {
    context->saved_data["route"] = at::IValue::make_capsule(c10::make_intrusive<SavedRoute>(route));
    return route.carry(rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto saved =
        c10::static_intrusive_pointer_cast<SavedRoute>(context->saved_data["route"].toCapsule());
    return {saved->route.backward().carry(gradients[0]), at::Tensor()};
  }
};

}  // namespace

at::Tensor Route::carry(const at::Tensor& rows) const {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = c10::sum_integers(received);
  at::Tensor result = at::empty(shape, rows.options());
  const std::vector<at::Tensor> outgoing = rows.contiguous().split_with_sizes(sent);
  const std::vector<at::Tensor> incoming = result.split_with_sizes(received);

  std::vector<Message> sends;
  std::vector<Message> receives;
  for (size_t index = 0; index < peers.size(); ++index) {
    if (peers[index] == group.rank()) {
      incoming[index].copy_(outgoing[index]);
      continue;
    }
    if (sent[index] > 0) sends.push_back({peers[index], outgoing[index]});
    if (received[index] > 0) receives.push_back({peers[index], incoming[index]});
  }
  group.exchange(sends, receives, label).wait();
  return result;
}

Route Route::backward() const {
  return {group, "gradients of " + label, peers, received, sent};
}

at::Tensor exchange_rows(const at::Tensor& rows, const Route& route) {
  return ExchangeRows::apply(rows, route);
}

}  // namespace shardwright::ops::context
