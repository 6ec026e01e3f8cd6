// Cross-entropy in place, a block to a row. One sweep finds the largest logit and the softmax's
// denominator together; a second overwrites the logits with their gradient.

#include <cfloat>
#include <climits>
#include <cmath>

#include "base/kernel.cuh"
#include "ops/cuda/launchers.h"

namespace shardwright::cuda {
namespace {

struct Softmax {
  float largest = -FLT_MAX;  ///< finite, so that a logit of minus infinity adds 0 and not NaN
  float total = 0;           ///< of exp(logit - largest)
  int first_largest = INT_MAX;
};

/// A thread must add its packs in the order of their columns.
template <int N>
__device__ void add_logits(const Floats<N>& logits, int column, Softmax& softmax) {
  float largest = logits[0];
  for (int i = 1; i < N; ++i) largest = fmaxf(largest, logits[i]);
  if (largest > softmax.largest) {
    softmax.total *= __expf(softmax.largest - largest);
    softmax.largest = largest;
    for (int i = N - 1; i >= 0; --i) {
      if (logits[i] == largest) softmax.first_largest = column + i;
    }
  }
  for (int i = 0; i < N; ++i) softmax.total += __expf(logits[i] - softmax.largest);
}

__device__ Softmax combine_threads(const Softmax& own) {
  Softmax all;
  all.largest = block_reduce(own.largest, Largest(), -FLT_MAX);
  all.total = block_reduce(own.total * __expf(own.largest - all.largest), Sum(), 0.0F);
  all.first_largest =
      block_reduce(own.largest == all.largest ? own.first_largest : INT_MAX, Smallest(), INT_MAX);
  return all;
}

/// Goes from the end of the row, which the first sweep has just left in the cache.
template <typename T, int N>
__device__ void write_gradient(T* logits, int vocabulary, int label, const Softmax& softmax) {
  const float inverse_total = 1.0F / softmax.total;
  const int stride = blockDim.x * N;
  for (int column = vocabulary - N - static_cast<int>(threadIdx.x) * N; column >= 0;
       column -= stride) {
    Floats<N> values = load<N>(logits + column);
    for (int i = 0; i < N; ++i) {
      values[i] =
          __expf(values[i] - softmax.largest) * inverse_total - (column + i == label ? 1.0F : 0.0F);
    }
    store(logits + column, values);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kMostThreads)
    cross_entropy_kernel(const CrossEntropyArguments in) {
  const int64_t row = blockIdx.x;
  T* logits = static_cast<T*>(in.logits) + row * in.vocabulary;
  const int64_t label = in.labels[row];
  // Read before the reductions' barriers, after which any thread may overwrite it.
  const float at_label =
      label >= 0 && label < in.vocabulary ? static_cast<float>(logits[label]) : NAN;

  Softmax own;
  const int stride = blockDim.x * N;
  for (int column = threadIdx.x * N; column < in.vocabulary; column += stride) {
    add_logits(load<N>(logits + column), column, own);
  }
  const Softmax softmax = combine_threads(own);
  if (threadIdx.x == 0) {
    in.losses[row] = logf(softmax.total) - (at_label - softmax.largest);
    in.predicted[row] = softmax.first_largest;
  }
  if (in.leave_gradient)
    write_gradient<T, N>(logits, in.vocabulary, static_cast<int>(label), softmax);
}

}  // namespace

void cross_entropy(const CrossEntropyArguments& in, Launch launch) {
  const int size = pack_size(launch.dtype, {in.logits}, {in.vocabulary});
  with_pack(launch.dtype, size, [&](auto element, auto n) {
    enqueue<cross_entropy_kernel<decltype(element), decltype(n)::value>>("cross_entropy",             dim3(in.rows), dim3(threads_for(in.vocabulary / size)), launch, in);
  });
}

}  // namespace shardwright::cuda
