// The MLP's first product with SwiGLU as its epilogue, which spares a read of gate and up. A block
// multiplies a tile of tokens by the same rows of both weights, so each warp ends up with matching
// pieces of the two. It uses Ampere's tensor-core instructions, so it runs only where it has been
// timed against cuBLAS and has won.

#include <cuda_pipeline_primitives.h>
#include <mma.h>

#include "base/kernel.cuh"
#include "ops/cuda/launchers.h"
#include "ops/cuda/swiglu.cuh"

namespace shardwright::cuda {
namespace {

using Bf16 = __nv_bfloat16;

constexpr int kFragment = 16;
constexpr int kGatedPack = kPackSize<Bf16>;
/// A tile has this many tokens, and this many columns of gate and of up.
constexpr int kGatedTile = 128;
constexpr int kWarpTokens = 64;
constexpr int kWarpColumns = 32;
constexpr int kWarpsAcross = kGatedTile / kWarpColumns;
constexpr int kGatedThreads = kGatedTile / kWarpTokens * kWarpsAcross * kWarpThreads;
/// Neighbouring blocks take this many tiles of tokens, so that the weights' tile stays in the
/// cache.
constexpr int kTilesInGroup = 16;

constexpr int kStages = 3;
constexpr int kStageDepth = 32;
constexpr int kStagePitch = kStageDepth + kGatedPack;  // spreads the rows over the banks

/// The tokens' rows, the gate's and the up projection's.
using Stage = Bf16[3][kGatedTile][kStagePitch];

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
namespace wmma = nvcuda::wmma;

template <typename Use, typename T, typename Layout = void>
using Fragment = wmma::fragment<Use, kFragment, kFragment, kFragment, T, Layout>;

/// A warp's part of gate, and of up.
using Sums =
    Fragment<wmma::accumulator, float>[2][kWarpTokens / kFragment][kWarpColumns / kFragment];

struct Corner {
  int64_t token;
  int64_t column;
};

/// Starts copying one step along the inner dimension. Beyond the matrices it writes zeros.
__device__ void fetch_stage(const GatedProductArguments& in, Corner tile, int64_t depth,
                            Stage& stage) {
  constexpr int kPacksInRow = kStageDepth / kGatedPack;
  const Bf16* weight = static_cast<const Bf16*>(in.weight);
#pragma unroll
  for (int part = 0; part < 3; ++part) {
    const Bf16* matrix =
        part == 0 ? static_cast<const Bf16*>(in.x) : weight + (part - 1) * in.width * in.inputs;
#pragma unroll
    for (int turn = 0; turn < kGatedTile * kPacksInRow / kGatedThreads; ++turn) {
      const int index = turn * kGatedThreads + threadIdx.x;
      const int64_t row = (part == 0 ? tile.token : tile.column) + index / kPacksInRow;
      const int64_t column = depth + index % kPacksInRow * kGatedPack;
      Bf16* to = &stage[part][index / kPacksInRow][index % kPacksInRow * kGatedPack];
      if (row < (part == 0 ? in.tokens : in.width) && column < in.inputs) {
        __pipeline_memcpy_async(to, matrix + row * in.inputs + column, kPackBytes);
      } else {
        *reinterpret_cast<uint4*>(to) = {};
      }
    }
  }
  __pipeline_commit();
}

__device__ void multiply_stage(const Stage& stage, Corner warp, Sums& sums) {
#pragma unroll
  for (int depth = 0; depth < kStageDepth; depth += kFragment) {
    Fragment<wmma::matrix_a, Bf16, wmma::row_major> tokens[kWarpTokens / kFragment];
#pragma unroll
    for (int i = 0; i < kWarpTokens / kFragment; ++i) {
      wmma::load_matrix_sync(tokens[i], &stage[0][warp.token + i * kFragment][depth], kStagePitch);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int j = 0; j < kWarpColumns / kFragment; ++j) {
        Fragment<wmma::matrix_b, Bf16, wmma::col_major> weights;
        wmma::load_matrix_sync(weights, &stage[1 + half][warp.column + j * kFragment][depth],
                               kStagePitch);
#pragma unroll
        for (int i = 0; i < kWarpTokens / kFragment; ++i) {
          wmma::mma_sync(sums[half][i][j], tokens[i], weights, sums[half][i][j]);
        }
      }
    }
  }
}

/// A fragment's layout is hidden, so it passes through shared memory. Each lane gets half a row.
__device__ Floats<kGatedPack> own_part(const Fragment<wmma::accumulator, float>& sum,
                                       float* scratch) {
  wmma::store_matrix_sync(scratch, sum, kFragment, wmma::mem_row_major);
  __syncwarp();
  const Floats<kGatedPack> values =
      load<kGatedPack>(scratch + threadIdx.x % kWarpThreads * kGatedPack);
  __syncwarp();
  return convert<float>(convert<Bf16>(values));  // as backward will read it
}

__device__ void write_sums(const GatedProductArguments& in, Corner corner, const Sums& sums) {
  const int lane = threadIdx.x % kWarpThreads;
  float* scratch = reinterpret_cast<float*>(launch_shared_memory) +
                   threadIdx.x / kWarpThreads * kFragment * kFragment;
#pragma unroll
  for (int i = 0; i < kWarpTokens / kFragment; ++i) {
#pragma unroll
    for (int j = 0; j < kWarpColumns / kFragment; ++j) {
      const Floats<kGatedPack> gate = own_part(sums[0][i][j], scratch);
      const Floats<kGatedPack> up = own_part(sums[1][i][j], scratch);
      const int64_t token = corner.token + i * kFragment + lane / 2;
      const int64_t column = corner.column + j * kFragment + lane % 2 * kGatedPack;
      if (token >= in.tokens || column >= in.width) continue;
      Bf16* gate_up = static_cast<Bf16*>(in.gate_up) + token * 2 * in.width + column;
      store(gate_up, gate);
      store(gate_up + in.width, up);
      store(static_cast<Bf16*>(in.gated) + token * in.width + column, gated(gate, up));
    }
  }
}

__device__ void multiply_tile(const GatedProductArguments& in) {
  const Corner tile{(int64_t{blockIdx.y} * kTilesInGroup + blockIdx.x % kTilesInGroup) * kGatedTile,
                    int64_t{blockIdx.x} / kTilesInGroup * kGatedTile};
  if (tile.token >= in.tokens) return;
  const int warp_number = threadIdx.x / kWarpThreads;
  const Corner warp{warp_number / kWarpsAcross * kWarpTokens,
                    warp_number % kWarpsAcross * kWarpColumns};
  Stage* stages = reinterpret_cast<Stage*>(launch_shared_memory);
  Sums sums;
#pragma unroll
  for (auto& half : sums) {
#pragma unroll
    for (auto& row : half) {
#pragma unroll
      for (auto& sum : row) wmma::fill_fragment(sum, 0.0F);
    }
  }
  for (int step = 0; step < kStages - 1; ++step)
    fetch_stage(in, tile, step * kStageDepth, stages[step]);
  for (int step = 0; step * kStageDepth < in.inputs; ++step) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();  // this step's stage is whole, and the one before is free
    const int ahead = step + kStages - 1;
    fetch_stage(in, tile, ahead * kStageDepth, stages[ahead % kStages]);
    multiply_stage(stages[step % kStages], warp, sums);
  }
  __syncthreads();  // the stages become scratch memory
  write_sums(in, {tile.token + warp.token, tile.column + warp.column}, sums);
}
#else
__device__ void multiply_tile(const GatedProductArguments& /*in*/) {
  __trap();  // bf16 is refused on these cards
}
#endif

__global__ void __launch_bounds__(kGatedThreads)
    gated_product_kernel(const __grid_constant__ GatedProductArguments in) {
  multiply_tile(in);
}

}  // namespace

void gated_product(const GatedProductArguments& in, Launch launch) {
  const dim3 grid(blocks_for(in.width, kGatedTile) * kTilesInGroup,
                  blocks_for(in.tokens, kGatedTile * kTilesInGroup));
  enqueue<gated_product_kernel>("gated_product", grid, {kGatedThreads, kStages * sizeof(Stage)},
                                launch, in);
}

}  // namespace shardwright::cuda
