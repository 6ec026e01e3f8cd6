// SwiGLU. A thread takes one pack of the gate and the matching pack of the up projection.

#include "base/kernel.cuh"
#include "ops/cuda/amax.cuh"
#include "ops/cuda/launchers.h"
#include "ops/cuda/swiglu.cuh"

namespace shardwright::cuda {
namespace {

constexpr int kSwigluThreads = 256;

/// What one thread works on, in either direction.
template <typename T, int N>
struct SwigluPlace {
  __device__ explicit SwigluPlace(int64_t width)
      : token(global_thread() * N / width), column(global_thread() * N % width) {}

  __device__ Floats<N> read(const Strided& input, int64_t first_column = 0) const {
    return load<N>(static_cast<const T*>(input.data) + token * input.stride + first_column +
                   column);
  }

  __device__ void write(void* output, int64_t stride, int64_t first_column,
                        const Floats<N>& values) {
    store(static_cast<T*>(output) + token * stride + first_column + column, values);
    amax.add(values);
  }

  int64_t token;
  int64_t column;
  BlockAmax<T> amax;
};

struct SwigluForward {
  template <typename T, int N>
  static __device__ void apply(const SwigluArguments& in, SwigluPlace<T, N>& place,
                               const Floats<N>& gate, const Floats<N>& up) {
    place.write(in.result, in.width, 0, gated(gate, up));
  }
};

struct SwigluBackward {
  template <typename T, int N>
  static __device__ void apply(const SwigluArguments& in, SwigluPlace<T, N>& place,
                               const Floats<N>& gate, const Floats<N>& up) {
    const Floats<N> gradient = place.read(in.gradient);
    Floats<N> of_gate;
    Floats<N> of_up;
    for (int i = 0; i < N; ++i) {
      const float open = sigmoid(gate[i]);
      of_gate[i] = gradient[i] * up[i] * open * (1.0F + gate[i] * (1.0F - open));
      of_up[i] = gradient[i] * gate[i] * open;
    }
    place.write(in.result, 2 * in.width, 0, of_gate);
    place.write(in.result, 2 * in.width, in.width, of_up);
  }
};

template <typename Direction, typename T, int N>
__global__ void __launch_bounds__(kSwigluThreads)
    swiglu_kernel(const __grid_constant__ SwigluArguments in) {
  SwigluPlace<T, N> place(in.width);
  if (place.token < in.tokens) {
    Direction::apply(in, place, place.read(in.gate_up), place.read(in.gate_up, in.width));
  }
  place.amax.raise(in.amax);
}

template <typename Direction>
void enqueue_swiglu(const char* name, const SwigluArguments& in, Launch launch) {
  const int size = pack_size(launch.dtype, {in.gate_up.data, in.gradient.data, in.result},
                             {in.width, in.gate_up.stride, in.gradient.stride});
  const dim3 grid(blocks_for(in.tokens * in.width / size, kSwigluThreads));
  with_pack(launch.dtype, size, [&](auto element, auto n) {
    enqueue<swiglu_kernel<Direction, decltype(element), decltype(n)::value>>(
        name, grid, kSwigluThreads, launch, in);
  });
}

}  // namespace

void swiglu(const SwigluArguments& in, Launch launch) {
  enqueue_swiglu<SwigluForward>("swiglu", in, launch);
}

void swiglu_backward(const SwigluArguments& in, Launch launch) {
  enqueue_swiglu<SwigluBackward>("swiglu_backward", in, launch);
}

}  // namespace shardwright::cuda
