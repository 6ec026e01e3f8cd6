// The embedding's gradient. The tokens are sorted, and the block of the first of each run of equal
// tokens sums the run, so no atomics are needed and the bits repeat.

#include "base/kernel.cuh"
#include "ops/cuda/launchers.h"

namespace shardwright::cuda {
namespace {

constexpr int kAddRowsThreads = 128;

/// By bisection. With the end known, the loads of a frequent token's run can overlap.
__device__ int64_t end_of_run(const AddRowsArguments& in, int64_t first) {
  int64_t last = first;
  int64_t end = in.count;
  while (last + 1 < end) {
    const int64_t middle = (last + end) / 2;
    (in.sorted_rows[middle] == in.sorted_rows[first] ? last : end) = middle;
  }
  return end;
}

template <typename Total, typename T, int N>
__global__ void __launch_bounds__(kAddRowsThreads)
    add_rows_kernel(const __grid_constant__ AddRowsArguments in) {
  const int64_t first = blockIdx.x;
  const int64_t row = in.sorted_rows[first];
  const int64_t column = (int64_t{blockIdx.y} * kAddRowsThreads + threadIdx.x) * N;
  const bool starts_run = first == 0 || in.sorted_rows[first - 1] != row;
  if (!starts_run || row == in.skipped || column >= in.width) return;

  const T* values = static_cast<const T*>(in.values.data) + column;
  const int64_t end = end_of_run(in, first);
  Floats<N> sum = {};
#pragma unroll 4
  for (int64_t index = first; index < end; ++index) {
    const Floats<N> term = load<N>(values + in.order[index] * in.values.stride);
    for (int i = 0; i < N; ++i) sum[i] += term[i];
  }
  Total* total = static_cast<Total*>(in.total) + row * in.width + column;
  const Floats<N> before = load<N>(total);
  for (int i = 0; i < N; ++i) sum[i] += before[i];
  store(total, sum);
}

}  // namespace

void add_rows(const AddRowsArguments& in, Launch launch) {
  const int size =
      pack_size(launch.dtype, {in.values.data, in.total}, {in.width, in.values.stride});
  const dim3 grid(in.count, blocks_for(in.width / size, kAddRowsThreads));
  with_type(in.total_dtype, [&](auto total) {
    using Total = decltype(total);
    with_pack(launch.dtype, size, [&](auto element, auto n) {
      enqueue<add_rows_kernel<Total, decltype(element), decltype(n)::value>>(
          "add_rows", grid, kAddRowsThreads, launch, in);
    });
  });
}

}  // namespace shardwright::cuda
