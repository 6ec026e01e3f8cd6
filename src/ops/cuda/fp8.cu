// A tensor's amax, and its cast to FP8. The cast reads a tile once, and writes it as it lies and
// transposed. The transpose passes through shared memory, so both are written in whole sectors.

#include <cuda_fp8.h>

#include "base/kernel.cuh"
#include "ops/cuda/amax.cuh"
#include "ops/cuda/launchers.h"

namespace shardwright::cuda {
namespace {

constexpr int kFp8Threads = 256;
constexpr int kAmaxPacksPerThread = 4;

template <typename T, int N>
__global__ void __launch_bounds__(kFp8Threads) amax_kernel(const AmaxArguments in) {
  const int64_t first = int64_t{blockIdx.x} * kAmaxPacksPerThread * kFp8Threads + threadIdx.x;
  Pack<T, N> packs[kAmaxPacksPerThread] = {};
#pragma unroll
  for (int turn = 0; turn < kAmaxPacksPerThread; ++turn) {
    const int64_t index = first + int64_t{turn} * kFp8Threads;
    if (index * N < in.count) packs[turn] = static_cast<const Pack<T, N>*>(in.x)[index];
  }
  BlockAmax<T> amax;
  for (const Pack<T, N>& pack : packs) amax.add(convert<float>(pack));
  amax.raise(in.amax);
}

/// A thread casts a patch of a tile. Each column of a patch is one word of the transpose.
constexpr int kPatchRows = 4;
constexpr int kPatchColumns = 8;
constexpr int kTileColumns = 64;
constexpr int kPatchesAcross = kTileColumns / kPatchColumns;
constexpr int kPatchesDown = kFp8Threads / kPatchesAcross;
constexpr int kTileRows = kPatchesDown * kPatchRows;

/// The odd length spreads the words of neighbouring columns over the banks.
using TransposedTile = uint32_t[kTileColumns][kPatchesDown + 1];
using PatchRow = Pack<uint16_t, kPatchColumns / 2>;  // pairs of FP8 values

__device__ float fp8_scale(const Fp8CastArguments& in) {
  constexpr unsigned kExponentBits = 0x7f800000U;
  const float amax = *in.amax < in.least_amax ? in.least_amax : *in.amax;  // keeps a NaN
  return __uint_as_float(__float_as_uint(amax) & kExponentBits) / in.scaled_amax_floor;
}

template <__nv_fp8_interpretation_t kFormat>
__device__ PatchRow to_fp8(const Floats<kPatchColumns>& values, float factor) {
  PatchRow pairs;
  for (int i = 0; i < kPatchColumns; i += 2) {
    const float2 pair = {values[i] * factor, values[i + 1] * factor};
    pairs[i / 2] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, kFormat);
  }
  return pairs;
}

/// Writes this thread's patch as it lies, and leaves its transpose in `tile`. Beyond the last row
/// it reads zeros, which are the padding.
template <typename T, __nv_fp8_interpretation_t kFormat>
__device__ void cast_patch(const Fp8CastArguments& in, float factor, TransposedTile& tile) {
  const int down = threadIdx.x / kPatchesAcross;
  const int column_in_tile = threadIdx.x % kPatchesAcross * kPatchColumns;
  const int64_t row = int64_t{blockIdx.y} * kTileRows + down * kPatchRows;
  const int64_t column = int64_t{blockIdx.x} * kTileColumns + column_in_tile;
  if (column >= in.columns) return;

  Pack<T, kPatchColumns> patch[kPatchRows] = {};
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    if (row + i >= in.rows) continue;
    patch[i] = *reinterpret_cast<const Pack<T, kPatchColumns>*>(static_cast<const T*>(in.x.data) +
                                                                (row + i) * in.x.stride + column);
  }
  uint32_t words[kPatchColumns] = {};
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    const PatchRow pairs = to_fp8<kFormat>(convert<float>(patch[i]), factor);
    if (in.plain != nullptr && row + i < in.rows) {
      *reinterpret_cast<PatchRow*>(in.plain + (row + i) * in.columns + column) = pairs;
    }
    for (int j = 0; j < kPatchColumns; ++j) {
      words[j] |= (uint32_t{pairs[j / 2]} >> (j % 2 * 8) & 0xffU) << (i * 8);
    }
  }
  if (in.transposed == nullptr) return;
  for (int j = 0; j < kPatchColumns; ++j) tile[column_in_tile + j][down] = words[j];
}

__device__ void write_transposed(const Fp8CastArguments& in, const TransposedTile& tile) {
  constexpr int kWords = kPackSize<uint32_t>;
  constexpr int kPacksPerColumn = kTileRows / kPackBytes;
  for (int index = threadIdx.x; index < kTileColumns * kPacksPerColumn; index += kFp8Threads) {
    const int column_in_tile = index / kPacksPerColumn;
    const int pack = index % kPacksPerColumn;
    const int64_t row = int64_t{blockIdx.y} * kTileRows + pack * kPackBytes;
    const int64_t column = int64_t{blockIdx.x} * kTileColumns + column_in_tile;
    if (row >= in.padded_rows || column >= in.columns) continue;

    Pack<uint32_t, kWords> words;
    for (int i = 0; i < kWords; ++i) words[i] = tile[column_in_tile][pack * kWords + i];
    *reinterpret_cast<Pack<uint32_t, kWords>*>(in.transposed + column * in.padded_rows + row) =
        words;
  }
}

template <typename T, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kFp8Threads)
    cast_kernel(const __grid_constant__ Fp8CastArguments in) {
  __shared__ TransposedTile tile;
  const float scale = fp8_scale(in);
  if (global_thread() == 0 && blockIdx.y == 0) *in.scale = scale;
  cast_patch<T, kFormat>(in, 1.0F / scale, tile);
  if (in.transposed == nullptr) return;
  __syncthreads();
  write_transposed(in, tile);
}

}  // namespace

void amax(const AmaxArguments& in, Launch launch) {
  const int size = pack_size(launch.dtype, {in.x}, {in.count});
  const dim3 grid(blocks_for(in.count / size, int64_t{kFp8Threads} * kAmaxPacksPerThread));
  with_pack(launch.dtype, size, [&](auto element, auto n) {
    enqueue<amax_kernel<decltype(element), decltype(n)::value>>("amax", grid, kFp8Threads, launch,
                                                                in);
  });
}

void cast_to_fp8(const Fp8CastArguments& in, Launch launch) {
  const dim3 grid(blocks_for(in.columns, kTileColumns), blocks_for(in.rows, kTileRows));
  with_type(launch.dtype, [&](auto element) {
    using T = decltype(element);
    if (in.is_e5m2) {
      enqueue<cast_kernel<T, __NV_E5M2>>("cast_to_fp8", grid, kFp8Threads, launch, in);
    } else {
      enqueue<cast_kernel<T, __NV_E4M3>>("cast_to_fp8", grid, kFp8Threads, launch, in);
    }
  });
}

}  // namespace shardwright::cuda
