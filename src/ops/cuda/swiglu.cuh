#pragma once

#include "base/kernel.cuh"

namespace shardwright::cuda {

/// For a very negative x the divisor is infinite, and the result is 0.
__device__ inline float sigmoid(float x) {
  return __fdividef(1.0F, 1.0F + __expf(-x));
}

template <int N>
__device__ Floats<N> gated(const Floats<N>& gate, const Floats<N>& up) {
  Floats<N> result;
  for (int i = 0; i < N; ++i) result[i] = gate[i] * sigmoid(gate[i]) * up[i];
  return result;
}

}  // namespace shardwright::cuda
