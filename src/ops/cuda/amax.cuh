#pragma once

#include "base/kernel.cuh"

namespace shardwright::cuda {

/// The largest magnitude of the values that a block stores as T.
///
/// Magnitudes are compared by their bits, which order as they do and put NaN above infinity. A
/// maximum is the same in any order, so the atomic leaves the result repeatable.
template <typename T>
class BlockAmax {
 public:
  template <int N>
  __device__ void add(const Floats<N>& values) {
    for (int i = 0; i < N; ++i) bits_ = Larger()(bits_, bits_of(values[i]));
  }

  /// Raises `*amax` to it, unless that is null. Every thread of the block must call it, once.
  __device__ void raise(float* amax) const {
    if (amax == nullptr) return;
    const unsigned largest = block_reduce(bits_, Larger(), 0U);
    if (thread_in_block() != 0) return;
    atomicMax(reinterpret_cast<unsigned*>(amax), bits_of(rounded<T>(__uint_as_float(largest))));
  }

 private:
  struct Larger {
    __device__ unsigned operator()(unsigned a, unsigned b) const { return a > b ? a : b; }
  };

  static __device__ unsigned bits_of(float value) { return __float_as_uint(value) & 0x7fffffffU; }

  unsigned bits_ = 0;
};

}  // namespace shardwright::cuda
