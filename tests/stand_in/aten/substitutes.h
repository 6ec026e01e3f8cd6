#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <map>

namespace stand_in {

/// One call of an operator, on CPU tensors that alias the device's.
struct Call {
  const c10::FunctionSchema& schema;
  const torch::jit::Stack& arguments;
  /// As the real CUDA code allocated them.
  const torch::jit::Stack& results;

  /// None if the operator has no such argument.
  c10::IValue operator[](const char* name) const {
    const auto index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  }

  at::Tensor tensor(const char* name) const { return tensor_in((*this)[name]); }
  at::Tensor result(size_t index) const { return tensor_in(results[index]); }

  static at::Tensor tensor_in(const c10::IValue& x) {
    return x.isTensor() ? x.toTensor() : at::Tensor();
  }
};

/// Fills the results of an operator that has no CPU kernel.
using Substitute = void (*)(const Call&);

/// By name, as in "aten::mm.dtype".
const std::map<std::string, Substitute>& substitutes();

/// Of a matrix product or attention; 0 for any other call. It reads no value.
double flop_of(const Call& call);

void attention_forward(const Call& call);
void attention_backward(const Call& call);

}  // namespace stand_in
