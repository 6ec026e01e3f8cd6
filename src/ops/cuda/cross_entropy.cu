// Cross-entropy in place, a block to a row. One sweep finds the largest logit and the softmax's
// denominator together; a second overwrites the logits with their gradient. In between the row
// stays on the chip, in registers and then in shared memory, and only what is left is read again.

#include <algorithm>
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

/// A thread has one pack in each turn along the row. With the shared memory of an H100, these hold
/// 155,000 logits in bf16.
constexpr int kTurnsInRegisters = 5;

template <typename T, int N>
__global__ void __launch_bounds__(kMostThreads, 1)
    cross_entropy_kernel(const CrossEntropyArguments in, int turns_in_shared) {
  const int64_t row = blockIdx.x;
  Pack<T, N>* packs =
      reinterpret_cast<Pack<T, N>*>(static_cast<T*>(in.logits) + row * in.vocabulary);
  const int count = in.vocabulary / N;
  const int64_t label = in.labels[row];
  const float weight = in.weights == nullptr ? 1.0F : in.weights[row];
  // Read before the reductions' barriers, after which any thread may overwrite it.
  const float at_label = label >= 0 && label < in.vocabulary
                             ? static_cast<float>(reinterpret_cast<T*>(packs)[label])
                             : NAN;
  const int first_shared = kTurnsInRegisters * blockDim.x;
  const int end_of_shared = first_shared + turns_in_shared * blockDim.x;
  // As words, so that two bf16 numbers share a register.
  using Word = WordOf<Pack<T, N>>;
  const auto* words = reinterpret_cast<const Word*>(packs);
  auto* shared = reinterpret_cast<Word*>(launch_shared_memory);
  const auto numbers_of = [](const Word& word) {
    return convert<float>(load_pack(reinterpret_cast<const Pack<T, N>*>(&word)));
  };

  Word held[kTurnsInRegisters] = {};
#pragma unroll
  for (int turn = 0, at = threadIdx.x; turn < kTurnsInRegisters; ++turn, at += blockDim.x) {
    if (at < count) held[turn] = words[at];
  }
  Softmax own;
#pragma unroll
  for (int turn = 0, at = threadIdx.x; turn < kTurnsInRegisters; ++turn, at += blockDim.x) {
    if (at < count) add_logits(numbers_of(held[turn]), at * N, own);
  }
#pragma unroll 2
  for (int at = first_shared + threadIdx.x; at < count; at += blockDim.x) {
    const Word word = words[at];
    if (at < end_of_shared) shared[at - first_shared] = word;
    add_logits(numbers_of(word), at * N, own);
  }
  const Softmax softmax = combine_threads(own);
  if (threadIdx.x == 0) {
    in.losses[row] = weight * (logf(softmax.total) - (at_label - softmax.largest));
    in.predicted[row] = weight == 0 ? -1 : softmax.first_largest;
  }
  if (!in.leave_gradient) return;

  const float factor = weight / softmax.total;
  const auto write_gradient = [&, label = static_cast<int>(label)](int at, Word logits) {
    Floats<N> values = numbers_of(logits);
    for (int i = 0; i < N; ++i) {
      values[i] =
          __expf(values[i] - softmax.largest) * factor - (at * N + i == label ? weight : 0.0F);
    }
    store_pack(packs + at, convert<T>(values));
  };
#pragma unroll
  for (int turn = 0, at = threadIdx.x; turn < kTurnsInRegisters; ++turn, at += blockDim.x) {
    if (at < count) write_gradient(at, held[turn]);
  }
#pragma unroll 1
  for (int at = first_shared + threadIdx.x; at < count; at += blockDim.x) {
    write_gradient(at, at < end_of_shared ? shared[at - first_shared] : words[at]);
  }
}

}  // namespace

void cross_entropy(const CrossEntropyArguments& in, Launch launch) {
  constexpr int kBytesForReductions = 1024;
  const int size = pack_size(launch.dtype, {in.logits}, {in.vocabulary});
  const int threads = threads_for(in.vocabulary / size);
  const int room = in.leave_gradient ? device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                                           kBytesForReductions
                                     : 0;
  const int turns_left =
      std::max<int>(blocks_for(in.vocabulary / size, threads) - kTurnsInRegisters, 0);
  with_pack(launch.dtype, size, [&](auto element, auto n) {
    const int turn_bytes = threads * size * sizeof(element);
    const int turns = std::min(turns_left, room / turn_bytes);
    enqueue<cross_entropy_kernel<decltype(element), decltype(n)::value>>(
        "cross_entropy", dim3(in.rows), {dim3(threads), turns * turn_bytes}, launch, in, turns);
  });
}

}  // namespace shardwright::cuda
