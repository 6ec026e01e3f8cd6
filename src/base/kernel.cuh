#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <string>
#include <type_traits>

#include "base/kernel_launch.h"
#include "shardwright/base/error.h"

/// The parts that all our CUDA kernels are made of. The tests also compile kernels for the CPU,
/// against tests/ops/emulation/, which has to provide whatever of CUDA they use.
namespace shardwright::cuda {

constexpr int kWarpThreads = 32;
constexpr int kMostThreads = 1024;
constexpr int kPackBytes = 16;

/// How many elements the widest load moves.
template <typename T>
constexpr int kPackSize = kPackBytes / sizeof(T);

/// N consecutive elements, which move in one instruction for every 16 bytes.
template <typename T, int N>
struct alignas(N < kPackSize<T> ? N * sizeof(T) : kPackBytes) Pack {
  T elements[N];

  __device__ T& operator[](int i) { return elements[i]; }
  __device__ const T& operator[](int i) const { return elements[i]; }
};

template <int N>
using Floats = Pack<float, N>;

template <typename To, typename From, int N>
__device__ Pack<To, N> convert(const Pack<From, N>& pack) {
  Pack<To, N> result;
  for (int i = 0; i < N; ++i) result[i] = static_cast<To>(pack[i]);
  return result;
}

/// Left to itself, the compiler may move a pack an element at a time. It keeps these words whole.
template <typename P>
using WordOf =
    std::conditional_t<alignof(P) == 16, uint4, std::conditional_t<alignof(P) == 8, uint2, P>>;

template <typename P>
constexpr size_t kWordsIn = sizeof(P) / sizeof(WordOf<P>);  // NOLINT(bugprone-sizeof-expression)

template <typename P>
__device__ P load_pack(const P* address) {
  P pack;
#pragma unroll
  for (size_t i = 0; i < kWordsIn<P>; ++i) {
    const WordOf<P> word = reinterpret_cast<const WordOf<P>*>(address)[i];
    memcpy(reinterpret_cast<char*>(&pack) + i * sizeof(word), &word, sizeof(word));
  }
  return pack;
}

/// To global memory alone. The compiler splits even a word's assignment, but not the intrinsic.
template <typename P>
__device__ void store_pack(P* address, const P& pack) {
  if constexpr (std::is_same_v<WordOf<P>, P>) {
    *address = pack;
  } else {
#pragma unroll
    for (size_t i = 0; i < kWordsIn<P>; ++i) {
      WordOf<P> word;
      memcpy(&word, reinterpret_cast<const char*>(&pack) + i * sizeof(word), sizeof(word));
      __stwb(reinterpret_cast<WordOf<P>*>(address) + i, word);
    }
  }
}

template <int N, typename T>
__device__ Floats<N> load(const T* address) {
  return convert<float>(load_pack(reinterpret_cast<const Pack<T, N>*>(address)));
}

template <int N, typename T>
__device__ void store(T* address, const Floats<N>& values) {
  store_pack(reinterpret_cast<Pack<T, N>*>(address), convert<T>(values));
}

/// What `value` would read as after being stored in a T.
template <typename T>
__device__ float rounded(float value) {
  return static_cast<float>(static_cast<T>(value));
}

__host__ __device__ inline bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kPackBytes == 0;
}

__device__ inline int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ inline unsigned thread_in_block() {
  return threadIdx.y * blockDim.x + threadIdx.x;
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Smallest {
  __device__ int operator()(int a, int b) const { return a < b ? a : b; }
};

/// Combines the values of each run of `lanes` threads, a power of two, and gives all of them the
/// result. The whole warp must call it.
template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine, int lanes = kWarpThreads) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  return value;
}

/// The same over a block of whole warps, in a fixed order.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine, T neutral) {
  __shared__ T of_warps[kMostThreads / kWarpThreads];
  const unsigned lane = thread_in_block() % kWarpThreads;
  value = warp_reduce(value, combine);
  if (lane == 0) of_warps[thread_in_block() / kWarpThreads] = value;
  __syncthreads();
  value = lane < blockDim.x * blockDim.y / kWarpThreads ? of_warps[lane] : neutral;
  __syncthreads();  // the next call writes to the same memory
  return warp_reduce(value, combine);
}

constexpr int64_t blocks_for(int64_t count, int64_t per_block) {
  return (count + per_block - 1) / per_block;
}

/// Whole warps with a thread for each of `count` items, as far as a block allows.
constexpr int threads_for(int64_t count) {
  return count < kMostThreads ? blocks_for(count, kWarpThreads) * kWarpThreads : kMostThreads;
}

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw Error(std::string(action) + ": " + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "finding the device");
  check(cudaDeviceGetAttribute(&value, attribute, device), "asking about the device");
  return value;
}

/// The shared memory that is sized at the launch.
extern __shared__ __align__(128) unsigned char launch_shared_memory[];

/// The threads of a block, and the bytes of `launch_shared_memory` that it needs.
struct Block {
  Block(dim3 threads, int shared_bytes = 0) : threads(threads), shared_bytes(shared_bytes) {}
  Block(int threads) : threads(threads) {}

  dim3 threads;
  int shared_bytes = 0;
};

/// Enqueues a kernel, unless the grid is empty.
template <auto kKernel, typename... Arguments>
void enqueue(const char* name, dim3 grid, Block block, Launch launch,
             const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0) return;
  if (block.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               block.shared_bytes),
          name);
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = block.threads;
  config.dynamicSmemBytes = block.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), name);
}

/// Calls `body` with a value of the element type.
template <typename Body>
void with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat) {
    body(float{});
  } else {
    body(__nv_bfloat16{});
  }
}

/// The elements in a pack: 16 bytes of them if every address and every width or stride allows.
inline int pack_size(Dtype dtype, std::initializer_list<const void*> addresses,
                     std::initializer_list<int64_t> extents) {
  const int widest = dtype == Dtype::kFloat ? kPackSize<float> : kPackSize<__nv_bfloat16>;
  for (const void* address : addresses) {
    if (!is_aligned(address)) return 1;
  }
  for (const int64_t extent : extents) {
    if (extent % widest != 0) return 1;
  }
  return widest;
}

/// Calls `body` with a value of the element type, and the result of `pack_size` as a constant.
template <typename Body>
void with_pack(Dtype dtype, int size, const Body& body) {
  with_type(dtype, [&](auto element) {
    if (size == 1) {
      body(element, std::integral_constant<int, 1>());
    } else {
      body(element, std::integral_constant<int, kPackSize<decltype(element)>>());
    }
  });
}

}  // namespace shardwright::cuda
