// The checked longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "ops/emulation/device.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdlib>
#include <memory>
#include <span>
#include <utility>

namespace shardwright::cuda {

alignas(128) thread_local unsigned char launch_shared_memory[emulation::kMostSharedBytes];

}  // namespace shardwright::cuda

namespace shardwright::emulation {
namespace {

constexpr size_t kWarpThreads = 32;
constexpr size_t kMostThreads = 1024;
constexpr unsigned kMostBlocksAlongY = 65535;

enum class State : uint8_t { kAtExchange, kAtBarrier, kDone };

/// Started by makecontext, and switched by _longjmp, which makes no system call.
struct Fiber {
  jmp_buf context;
  bool is_started = false;
  Extent thread;
  State state;
  uint64_t offered;
  uint64_t received;
  int distance;
  std::array<char, 32 << 10> stack;
};

jmp_buf scheduler;
Fiber* running = nullptr;
const std::function<void()>* running_kernel = nullptr;
int64_t grid_count = 0;

void yield(State state) {
  running->state = state;
  if (_setjmp(running->context) == 0) _longjmp(scheduler, 1);
}

void serve_blocks() {
  while (true) {
    (*running_kernel)();
    yield(State::kDone);
  }
}

void resume(Fiber& fiber) {
  running = &fiber;
  place.thread = fiber.thread;
  if (_setjmp(scheduler) != 0) return;
  if (std::exchange(fiber.is_started, true)) _longjmp(fiber.context, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack.data();
  start.uc_stack.ss_size = fiber.stack.size();
  makecontext(&start, serve_blocks, 0);
  setcontext(&start);
}

size_t count_in(State state, std::span<Fiber> fibers) {
  return std::ranges::count(fibers, state, &Fiber::state);
}

/// Runs a warp as far ahead of the others as CUDA could: to a barrier, or to its end.
const char* run_warp(std::span<Fiber> lanes) {
  while (true) {
    for (Fiber& lane : lanes) resume(lane);
    const size_t exchanging = count_in(State::kAtExchange, lanes);
    if (exchanging == 0) return nullptr;
    if (exchanging != kWarpThreads) return "only part of a warp reached a shuffle";
    for (size_t lane = 0; lane < kWarpThreads; ++lane) {
      lanes[lane].received = lanes[lane ^ lanes[lane].distance].offered;
    }
  }
}

const char* run_block(std::span<Fiber> fibers, bool last_warp_first) {
  const size_t warps = (fibers.size() + kWarpThreads - 1) / kWarpThreads;
  while (true) {
    for (size_t turn = 0; turn < warps; ++turn) {
      const size_t first = (last_warp_first ? warps - 1 - turn : turn) * kWarpThreads;
      const size_t lanes = std::min(kWarpThreads, fibers.size() - first);
      if (const char* fault = run_warp(fibers.subspan(first, lanes))) return fault;
    }
    const size_t waiting = count_in(State::kAtBarrier, fibers);
    if (waiting == 0) return nullptr;
    if (waiting != fibers.size()) return "only part of a block reached a barrier";
  }
}

}  // namespace

const char* run_grid(const Grid& grid, const std::function<void()>& kernel,
                     std::optional<unsigned> only_block) {
  static const auto pool = std::make_unique_for_overwrite<Fiber[]>(kMostThreads);
  const auto& [blocks, threads, shared_bytes] = grid;
  const size_t count = size_t{threads.x} * threads.y;
  if (count == 0 || count > kMostThreads || blocks.x == 0 || blocks.y == 0 ||
      blocks.y > kMostBlocksAlongY || shared_bytes > kMostSharedBytes) {
    return "invalid configuration argument";
  }
  const std::span<Fiber> fibers(pool.get(), count);
  for (unsigned i = 0; i < count; ++i) fibers[i].thread = {i % threads.x, i / threads.x};
  running_kernel = &kernel;
  place.threads = threads;
  place.blocks = blocks;
  ++grid_count;

  constexpr unsigned char kNanByte = 0xff;
  const std::span<unsigned char> shared(cuda::launch_shared_memory);
  const auto beyond =
      shared.subspan(shared_bytes, std::min<size_t>(shared.size() - shared_bytes, 64));
  const unsigned end = only_block ? *only_block + 1 : blocks.x * blocks.y;
  for (unsigned block = only_block.value_or(0); block < end; ++block) {
    place.block = {block % blocks.x, block / blocks.x};
    std::ranges::fill(shared.first(shared_bytes + beyond.size()), kNanByte);
    // The order of the warps alternates, so that a missing barrier shows whichever way it races.
    if (const char* fault = run_block(fibers, block % 2 == 1)) {
      for (Fiber& fiber : fibers) fiber.is_started = false;
      return fault;
    }
    if (std::ranges::count(beyond, kNanByte) != std::ssize(beyond))
      return "a write beyond shared memory";
  }
  return nullptr;
}

std::vector<CompiledKernel>& compiled_kernels() {
  static std::vector<CompiledKernel> kernels;
  return kernels;
}

int64_t grids_run() {
  return grid_count;
}

void check_is_global(const void* address) {
  const auto first = reinterpret_cast<uintptr_t>(cuda::launch_shared_memory);
  if (reinterpret_cast<uintptr_t>(address) - first < kMostSharedBytes) std::abort();
}

void wait_for_block() {
  yield(State::kAtBarrier);
}

uint64_t exchange_in_warp(uint64_t bits, int distance) {
  running->offered = bits;
  running->distance = distance;
  yield(State::kAtExchange);
  return running->received;
}

}  // namespace shardwright::emulation
