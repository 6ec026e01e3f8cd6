// AdamW and the sum of squares over many tensors in few launches. The tensors' addresses travel as
// kernel arguments, so nothing is copied to the device first. A block takes one chunk of one
// tensor.

#include <cmath>

#include "base/kernel.cuh"
#include "optim/cuda/launchers.h"

namespace shardwright::cuda {
namespace {

constexpr int kChunkThreads = 256;
constexpr int kChunkElements = 8192;

template <typename Item>
struct Batch {
  /// A kernel's arguments may take 4 KiB in all.
  static constexpr int kCapacity = 4000 / (sizeof(Item) + sizeof(int));

  Item items[kCapacity];
  int end_blocks[kCapacity];  ///< for each item, the first block after its own
  int size;

  int blocks() const { return size == 0 ? 0 : end_blocks[size - 1]; }
};

template <typename Item, typename Body>
void for_each_batch(const std::vector<Item>& items, const Body& body) {
  for (size_t next = 0; next < items.size();) {
    Batch<Item> batch = {};
    for (; next < items.size() && batch.size < Batch<Item>::kCapacity; ++next, ++batch.size) {
      batch.items[batch.size] = items[next];
      batch.end_blocks[batch.size] = batch.blocks() + blocks_for(items[next].count, kChunkElements);
    }
    body(batch);
  }
}

struct Chunk {
  int item;
  int count;
  int64_t begin;
};

template <typename Item>
__device__ Chunk own_chunk(const Batch<Item>& batch) {
  const int block = blockIdx.x;
  int low = 0;
  for (int high = batch.size - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (block < batch.end_blocks[middle]) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const int64_t begin =
      int64_t{block - (low == 0 ? 0 : batch.end_blocks[low - 1])} * kChunkElements;
  const int64_t rest = batch.items[low].count - begin;
  return {low, rest < kChunkElements ? static_cast<int>(rest) : kChunkElements, begin};
}

__device__ bool skips(const float* norm) {
  return norm != nullptr && !std::isfinite(*norm);
}

template <typename T, int N>
__device__ void update_pack(const UpdateSlice& slice, int64_t at,
                            const adamw::Factors<float>& factors, uint64_t noise) {
  Floats<N> weight = load<N>(static_cast<T*>(slice.weight) + at);
  const Floats<N> gradient = load<N>(static_cast<const T*>(slice.gradient) + at);
  Floats<N> exp_avg = load<N>(static_cast<T*>(slice.exp_avg) + at);
  Floats<N> exp_avg_sq = load<N>(static_cast<T*>(slice.exp_avg_sq) + at);
  for (int i = 0; i < N; ++i) {
    adamw::update_element(factors, weight[i], gradient[i], exp_avg[i], exp_avg_sq[i]);
    if (sizeof(T) == 2 && slice.first_index >= 0) {
      adamw::round_element(noise + (at + i) * kGoldenRatio, weight[i], exp_avg[i], exp_avg_sq[i]);
    }
  }
  store(static_cast<T*>(slice.weight) + at, weight);
  if (slice.cast != nullptr) store(static_cast<__nv_bfloat16*>(slice.cast) + at, weight);
  store(static_cast<T*>(slice.exp_avg) + at, exp_avg);
  store(static_cast<T*>(slice.exp_avg_sq) + at, exp_avg_sq);
}

template <typename T>
__global__ void __launch_bounds__(kChunkThreads)
    update_kernel(const __grid_constant__ Batch<UpdateSlice> batch, const float* norm,
                  float max_norm) {
  if (skips(norm)) return;
  const Chunk chunk = own_chunk(batch);
  const UpdateSlice slice = batch.items[chunk.item];

  // The bias corrections take powers in fp64, so one thread works them out.
  __shared__ adamw::Factors<float> shared_factors;
  if (threadIdx.x == 0) {
    const float clip = norm == nullptr ? 1.0F : adamw::clip_factor(*norm, max_norm);
    shared_factors = adamw::factors_at<float>(*slice.step + 1, slice.settings, clip);
  }
  __syncthreads();
  const adamw::Factors<float> factors = shared_factors;
  const uint64_t noise = adamw::noise_at(slice.rounding_key, *slice.step + 1, slice.first_index);

  constexpr int kSize = kPackSize<T>;
  const bool aligned = is_aligned(slice.weight) && is_aligned(slice.gradient) &&
                       is_aligned(slice.exp_avg) && is_aligned(slice.exp_avg_sq) &&
                       is_aligned(slice.cast);
  const int packed = aligned ? chunk.count / kSize * kSize : 0;
  for (int i = threadIdx.x * kSize; i < packed; i += kChunkThreads * kSize) {
    update_pack<T, kSize>(slice, chunk.begin + i, factors, noise);
  }
  for (int i = packed + threadIdx.x; i < chunk.count; i += kChunkThreads) {
    update_pack<T, 1>(slice, chunk.begin + i, factors, noise);
  }
}

/// A launch of its own, because every block of the update reads the old count.
__global__ void count_step_kernel(const __grid_constant__ Batch<UpdateSlice> batch,
                                  const float* norm) {
  if (!skips(norm)) ++*batch.items[threadIdx.x].step;
}

/// The first `count` elements of a pack that may be unaligned, and then zeros.
template <int N, typename T>
__device__ Floats<N> load_some(const T* address, int count) {
  if (count >= N && is_aligned(address)) return load<N>(address);
  Floats<N> values;
  for (int i = 0; i < N; ++i) values[i] = i < count ? static_cast<float>(address[i]) : 0.0F;
  return values;
}

/// The order of the sum depends on the tensors' sizes alone, and not on their addresses.
template <typename T>
__global__ void __launch_bounds__(kChunkThreads)
    squares_kernel(const __grid_constant__ Batch<Elements> batch, double* partials) {
  constexpr int kSize = kPackSize<T>;
  const Chunk chunk = own_chunk(batch);
  const T* data = static_cast<const T*>(batch.items[chunk.item].data) + chunk.begin;
  double total = 0;
  for (int at = threadIdx.x * kSize; at < chunk.count; at += kChunkThreads * kSize) {
    const Floats<kSize> values = load_some<kSize>(data + at, chunk.count - at);
    for (int i = 0; i < kSize; ++i) total += static_cast<double>(values[i]) * values[i];
  }
  total = block_reduce(total, Sum(), 0.0);
  if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

}  // namespace

void adamw_update(const std::vector<UpdateSlice>& slices, const float* norm, float max_norm,
                  Launch launch) {
  for_each_batch(slices, [&](const Batch<UpdateSlice>& batch) {
    with_type(launch.dtype, [&](auto element) {
      enqueue<update_kernel<decltype(element)>>("adamw_update", batch.blocks(), kChunkThreads,
                                                launch, batch, norm, max_norm);
    });
    enqueue<count_step_kernel>("adamw_update", 1, batch.size, launch, batch, norm);
  });
}

int64_t count_square_partials(const std::vector<Elements>& tensors) {
  int64_t count = 0;
  for (const Elements& tensor : tensors) count += blocks_for(tensor.count, kChunkElements);
  return count;
}

void sum_squares(const std::vector<Elements>& tensors, double* partials, Launch launch) {
  for_each_batch(tensors, [&](const Batch<Elements>& batch) {
    with_type(launch.dtype, [&](auto element) {
      enqueue<squares_kernel<decltype(element)>>("sum_of_squares", batch.blocks(), kChunkThreads,
                                                 launch, batch, partials);
    });
    partials += batch.blocks();
  });
}

}  // namespace shardwright::cuda
