// Rotary position embedding. A thread rotates one pack from each half of a head.

#include "base/kernel.cuh"
#include "ops/cuda/launchers.h"

namespace shardwright::cuda {
namespace {

constexpr int kRopeThreads = 256;

template <typename T, int N>
__global__ void __launch_bounds__(kRopeThreads) rope_kernel(const RopeArguments in) {
  const int64_t half = in.shape.width / 2;
  const int64_t row = global_thread() * N / half;
  const int64_t column = global_thread() * N % half;
  const int64_t token = row / in.shape.heads;
  const int64_t head = row % in.shape.heads;
  if (token >= in.shape.tokens) return;

  const T* x = static_cast<const T*>(in.x.data) + token * in.x.stride + head * in.shape.width;
  const Floats<N> low = load<N>(x + column);
  const Floats<N> high = load<N>(x + half + column);
  const Floats<N> cosine = load<N>(in.cos + token * half + column);
  const Floats<N> sine = load<N>(in.sin + token * half + column);
  Floats<N> new_low;
  Floats<N> new_high;
  for (int i = 0; i < N; ++i) {
    new_low[i] = low[i] * cosine[i] - high[i] * (sine[i] * in.direction);
    new_high[i] = high[i] * cosine[i] + low[i] * (sine[i] * in.direction);
  }
  T* rotated = static_cast<T*>(in.rotated) + row * in.shape.width;
  store(rotated + column, new_low);
  store(rotated + half + column, new_high);
}

}  // namespace

void rope(const RopeArguments& in, Launch launch) {
  const int64_t half = in.shape.width / 2;
  const int size =
      pack_size(launch.dtype, {in.x.data, in.cos, in.sin, in.rotated}, {half, in.x.stride});
  const dim3 grid(blocks_for(in.shape.tokens * in.shape.heads * half / size, kRopeThreads));
  with_pack(launch.dtype, size, [&](auto element, auto n) {
    enqueue("rope", rope_kernel<decltype(element), decltype(n)::value>, grid, kRopeThreads, launch,
            in);
  });
}

}  // namespace shardwright::cuda
