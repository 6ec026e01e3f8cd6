#include "ops/low_rank.h"

#include <ATen/ATen.h>

#include "ops/captured.h"
#include "ops/expect_tensor.h"
#include "ops/linear_products.h"
#include "shardwright/shard/gradient_sink.h"

namespace shardwright::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor columns_of(const at::Tensor& x, RowRange columns) {
  return x.slice(1, columns.begin, columns.end);
}

/// Calls `use(range, memory)` for equal parts of `count` lines of `length` elements.
template <typename Use>
void for_each_slab(int64_t count, int64_t length, const at::Tensor& like, const Use& use) {
  constexpr int64_t kTile = 128;
  const int64_t slabs = ceil_div(count * length, expanded_elements(like.is_cpu()));
  const int64_t lines = std::min(ceil_div(count, slabs * kTile) * kTile, count);
  const at::Tensor memory = like.new_empty({lines * length});
  for (int64_t begin = 0; begin < count; begin += lines) {
    const RowRange range{begin, std::min(begin + lines, count)};
    use(range, memory.narrow(0, 0, range.size() * length));
  }
}

/// Weights stacked by rows. A slab of them is never summed over, so each result is rounded once.
struct FrozenStack {
  int64_t outputs() const {
    int64_t rows = 0;
    for (const Frozen& weight : weights) rows += weight.packing.rows;
    return rows;
  }

  /// Undefined if any is quantized.
  at::Tensor dense() const {
    c10::SmallVector<at::Tensor, 4> parts;
    for (const Frozen& weight : weights) {
      if (weight.is_quantized()) return {};
      parts.push_back(weight.codes);
    }
    return stacked(parts);
  }

  at::Tensor expanded(const Window& window, const at::Tensor& memory) const {
    at::Tensor result = memory.view({window.rows.size(), window.columns.size()});
    int64_t first = 0;
    for (const Frozen& weight : weights) {
      const RowRange own{std::max<int64_t>(window.rows.begin - first, 0),
                         std::min(window.rows.end - first, weight.packing.rows)};
      if (own.size() > 0) {
        expand(weight, {own, window.columns},
               result.narrow(0, first + own.begin - window.rows.begin, own.size()));
      }
      first += weight.packing.rows;
    }
    return result;
  }

  void write_forward(const at::Tensor& y, Write write, const at::Tensor& x) const {
    if (const at::Tensor weight = dense(); weight.defined())
      return write_product(y, write, {x, weight.t(), {}, 1, tuned});
    for_each_slab(y.size(1), x.size(1), x, [&](RowRange rows, const at::Tensor& memory) {
      write_product(columns_of(y, rows), write, {x, expanded({rows, {0, x.size(1)}}, memory).t()});
    });
  }

  void write_backward(const at::Tensor& of_x, Write write, const at::Tensor& of_y) const {
    if (const at::Tensor weight = dense(); weight.defined())
      return write_product(of_x, write, {of_y, weight, {}, 1, tuned});
    const RowRange rows{0, of_y.size(1)};
    for_each_slab(of_x.size(1), rows.end, of_y, [&](RowRange columns, const at::Tensor& memory) {
      write_product(columns_of(of_x, columns), write, {of_y, expanded({rows, columns}, memory)});
    });
  }

  std::vector<Frozen> weights;
  bool tuned;
};

/// Each term's columns of `narrow`.
std::vector<at::Tensor> by_term(const at::Tensor& narrow, at::TensorList ups) {
  at::DimVector ranks;
  for (const at::Tensor& up : ups) ranks.push_back(up.size(1));
  return narrow.split_with_sizes(ranks, 1);
}

void write_terms(const at::Tensor& y, Write write, const at::Tensor& narrow,
                 const LowRank& adapters) {
  const std::vector<at::Tensor> parts = by_term(narrow, adapters.ups);
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [outputs, scale] = adapters.terms[i];
    write_product(columns_of(y, outputs), write, {parts[i], adapters.ups[i].t(), {}, scale});
  }
}

/// Appends the weights' gradients, which are undefined if they went to a sink.
void append_gradients(at::TensorList weights, const Product& product, variable_list& result) {
  if (const std::optional<GradientSink> sink = claim_gradient(weights)) {
    write_product(sink->total, write_mode(sink->overwrite), product);
    return result.resize(result.size() + weights.size());
  }
  at::DimVector rows;
  for (const at::Tensor& weight : weights) rows.push_back(weight.size(0));
  std::ranges::move(new_product(product).unsafe_split_with_sizes(rows), std::back_inserter(result));
}

/// Appends the gradients of the B's, and returns that of `narrow`.
at::Tensor backward_of_terms(const at::Tensor& of_y, const at::Tensor& narrow,
                             const LowRank& adapters, variable_list& result) {
  at::Tensor of_narrow = at::empty(narrow.sizes(), narrow.options());
  const std::vector<at::Tensor> parts = by_term(narrow, adapters.ups);
  const std::vector<at::Tensor> of_parts = by_term(of_narrow, adapters.ups);
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [outputs, scale] = adapters.terms[i];
    const at::Tensor own = columns_of(of_y, outputs);
    write_product(of_parts[i], Write::kReplace, {own, adapters.ups[i], {}, scale});
    append_gradients({adapters.ups[i]}, {own.t(), parts[i], {}, scale}, result);
  }
  return of_narrow;
}

struct FrozenCall {
  FrozenStack base;
  LowRank adapters;
  at::TensorList biases;  ///< only forward may read them
};

struct FrozenLinear : torch::autograd::Function<FrozenLinear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, at::TensorList ups,
                            at::TensorList downs, const FrozenCall* call) {
    const int64_t outputs = call->base.outputs();
    at::Tensor y = x.new_empty({x.size(0), outputs});
    int64_t adapted = 0;
    for (const at::Tensor& up : ups) adapted += up.size(0);
    const bool is_filled = !call->biases.empty() || (adapted > 0 && adapted < outputs);
    if (is_filled) call->biases.empty() ? y.zero_() : y.copy_(stacked(call->biases));
    if (adapted > 0) {
      const at::Tensor narrow = new_product({x, stacked(downs).t()});
      write_terms(y, write_mode(!is_filled), narrow, call->adapters);
      context->save_for_backward({x, narrow});
    }
    call->base.write_forward(y, write_mode(!is_filled && adapted == 0), x);
    capture(*context, *call);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const FrozenCall& call = captured<FrozenCall>(*context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& of_y = gradients[0];
    variable_list result(1);
    if (context->needs_input_grad(0))
      result[0] = of_y.new_empty({of_y.size(0), call.base.weights.front().packing.columns});
    const at::Tensor of_x = result[0];
    if (!saved.empty()) {
      const at::Tensor of_narrow = backward_of_terms(of_y, saved[1], call.adapters, result);
      append_gradients(call.adapters.downs, {of_narrow.t(), saved[0]}, result);
      if (of_x.defined())
        write_product(of_x, Write::kReplace, {of_narrow, stacked(call.adapters.downs)});
    }
    if (of_x.defined()) call.base.write_backward(of_x, write_mode(saved.empty()), of_y);
    result.emplace_back();
    return result;
  }
};

struct AddLowRank : torch::autograd::Function<AddLowRank> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& y, const at::Tensor& narrow,
                            at::TensorList /*ups*/, const LowRank* adapters) {
    write_terms(y, Write::kAdd, narrow, *adapters);
    context->mark_dirty({y});
    context->save_for_backward({narrow});
    capture(*context, *adapters);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list result{gradients[0], {}};
    const at::Tensor of_narrow = backward_of_terms(gradients[0], context->get_saved_variables()[0],
                                                   captured<LowRank>(*context), result);
    result[1] = of_narrow;
    result.emplace_back();
    return result;
  }
};

}  // namespace

at::Tensor frozen_linear(const at::Tensor& x, std::span<const Frozen> weights,
                         at::TensorList biases, const LowRank& adapters, bool tuned) {
  for (const Frozen& weight : weights)
    expect_tensor("frozen_linear: x", x, {x.size(0), weight.packing.columns}, x.options());
  const FrozenCall call{{{weights.begin(), weights.end()}, tuned}, adapters, biases};
  return FrozenLinear::apply(x, at::TensorList(adapters.ups), at::TensorList(adapters.downs),
                             &call);
}

at::Tensor add_low_rank(const at::Tensor& y, const at::Tensor& narrow, const LowRank& adapters) {
  return AddLowRank::apply(y, narrow, at::TensorList(adapters.ups), &adapters);
}

}  // namespace shardwright::ops
