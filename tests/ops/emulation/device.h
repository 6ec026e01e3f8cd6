#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

/// CUDA's execution model on one CPU thread: blocks run in turn, and their threads are fibers.
/// It shows that a kernel's indexing, barriers and arithmetic are right, and nothing of its speed.
namespace shardwright::emulation {

struct Extent {
  Extent(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}

  unsigned x;
  unsigned y;
};

struct Place {
  Extent thread;
  Extent block;
  Extent threads;
  Extent blocks;
};

/// Where the running thread is.
inline Place place;

constexpr size_t kMostSharedBytes = 227 << 10;

struct Grid {
  Extent blocks;
  Extent threads;
  size_t shared_bytes = 0;  ///< those that are sized at the launch
};

/// Runs `kernel` on every thread of a grid, or of one of its blocks. Returns null, or the rule of
/// CUDA's that was broken.
const char* run_grid(const Grid& grid, const std::function<void()>& kernel,
                     std::optional<unsigned> only_block = {});

/// Gives a kernel a copy of its arguments, which come as CUDA's runtime passes them.
using BindArguments = std::function<void()> (*)(void** arguments);

struct CompiledKernel {
  const char* mangled_name;  ///< of a type that has the kernel as its template argument
  BindArguments bind;
};

/// Every kernel that some launcher names.
std::vector<CompiledKernel>& compiled_kernels();

/// How many grids have run.
int64_t grids_run();

/// Returns when every thread of the block has called it.
void wait_for_block();

/// Returns the `bits` of the lane whose number is this one's xor `distance`. All 32 must call it.
uint64_t exchange_in_warp(uint64_t bits, int distance);

/// Aborts if `address` is in the block's shared memory, as an instruction for global memory would.
void check_is_global(const void* address);

}  // namespace shardwright::emulation
