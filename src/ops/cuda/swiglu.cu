// SwiGLU. A thread takes one pack of the gate and the matching pack of the up projection.

#include "base/kernel.cuh"
#include "ops/cuda/launchers.h"

namespace shardwright::cuda {
namespace {

constexpr int kSwigluThreads = 256;

/// For a very negative x the divisor is infinite, and the result is 0.
__device__ float sigmoid(float x) {
  return __fdividef(1.0F, 1.0F + __expf(-x));
}

template <typename T, int N>
__global__ void __launch_bounds__(kSwigluThreads) swiglu_kernel(const SwigluArguments in) {
  const int64_t token = global_thread() * N / in.width;
  const int64_t column = global_thread() * N % in.width;
  if (token >= in.tokens) return;

  const T* gate_up = static_cast<const T*>(in.gate_up.data) + token * in.gate_up.stride + column;
  const Floats<N> gate = load<N>(gate_up);
  const Floats<N> up = load<N>(gate_up + in.width);
  Floats<N> result;
  for (int i = 0; i < N; ++i) result[i] = gate[i] * sigmoid(gate[i]) * up[i];
  store(static_cast<T*>(in.result) + token * in.width + column, result);
}

template <typename T, int N>
__global__ void __launch_bounds__(kSwigluThreads) swiglu_backward_kernel(const SwigluArguments in) {
  const int64_t token = global_thread() * N / in.width;
  const int64_t column = global_thread() * N % in.width;
  if (token >= in.tokens) return;

  const T* gate_up = static_cast<const T*>(in.gate_up.data) + token * in.gate_up.stride + column;
  const Floats<N> gate = load<N>(gate_up);
  const Floats<N> up = load<N>(gate_up + in.width);
  const Floats<N> gradient =
      load<N>(static_cast<const T*>(in.gradient.data) + token * in.gradient.stride + column);
  Floats<N> of_gate;
  Floats<N> of_up;
  for (int i = 0; i < N; ++i) {
    const float open = sigmoid(gate[i]);
    of_gate[i] = gradient[i] * up[i] * open * (1.0F + gate[i] * (1.0F - open));
    of_up[i] = gradient[i] * gate[i] * open;
  }
  T* result = static_cast<T*>(in.result) + token * 2 * in.width + column;
  store(result, of_gate);
  store(result + in.width, of_up);
}

int swiglu_pack_size(const SwigluArguments& in, Dtype dtype) {
  return pack_size(dtype, {in.gate_up.data, in.gradient.data, in.result},
                   {in.width, in.gate_up.stride, in.gradient.stride});
}

dim3 swiglu_grid(const SwigluArguments& in, int size) {
  return dim3(blocks_for(in.tokens * in.width / size, kSwigluThreads));
}

}  // namespace

void swiglu(const SwigluArguments& in, Launch launch) {
  with_pack(launch.dtype, swiglu_pack_size(in, launch.dtype), [&](auto element, auto n) {
    enqueue("swiglu", swiglu_kernel<decltype(element), decltype(n)::value>, swiglu_grid(in, n),
            kSwigluThreads, launch, in);
  });
}

void swiglu_backward(const SwigluArguments& in, Launch launch) {
  with_pack(launch.dtype, swiglu_pack_size(in, launch.dtype), [&](auto element, auto n) {
    enqueue("swiglu_backward", swiglu_backward_kernel<decltype(element), decltype(n)::value>,
            swiglu_grid(in, n), kSwigluThreads, launch, in);
  });
}

}  // namespace shardwright::cuda
