#include "ops/emulation/device.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>

namespace shardwright::emulation {
namespace {

constexpr size_t kWarpThreads = 32;
constexpr size_t kMostThreads = 1024;
constexpr unsigned kMostBlocksAlongY = 65535;

enum class State : uint8_t { kAtExchange, kAtBarrier, kDone };

struct Fiber {
  ucontext_t context;
  Extent thread;
  State state;
  uint64_t offered;
  uint64_t received;
  int distance;
  std::array<char, 32 << 10> stack;
};

ucontext_t scheduler;
Fiber* running = nullptr;
const std::function<void()>* running_kernel = nullptr;
int64_t grid_count = 0;

void yield(State state) {
  running->state = state;
  swapcontext(&running->context, &scheduler);
}

void serve_blocks() {
  while (true) {
    (*running_kernel)();
    yield(State::kDone);
  }
}

void start(Fiber& fiber, Extent thread) {
  fiber.thread = thread;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack.data();
  fiber.context.uc_stack.ss_size = fiber.stack.size();
  makecontext(&fiber.context, serve_blocks, 0);
}

size_t count_in(State state, std::span<Fiber> fibers) {
  return std::ranges::count(fibers, state, &Fiber::state);
}

/// Runs a warp as far ahead of the others as CUDA could: to a barrier, or to its end.
const char* run_warp(std::span<Fiber> lanes) {
  while (true) {
    for (Fiber& lane : lanes) {
      running = &lane;
      place.thread = lane.thread;
      swapcontext(&scheduler, &lane.context);
    }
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

const char* run_grid(Extent blocks, Extent threads, const std::function<void()>& kernel) {
  static const auto pool = std::make_unique<std::array<Fiber, kMostThreads>>();
  const size_t count = size_t{threads.x} * threads.y;
  if (count == 0 || count > kMostThreads || blocks.x == 0 || blocks.y == 0 ||
      blocks.y > kMostBlocksAlongY) {
    return "invalid configuration argument";
  }
  const std::span<Fiber> fibers(pool->data(), count);
  for (unsigned i = 0; i < count; ++i) start(fibers[i], {i % threads.x, i / threads.x});
  running_kernel = &kernel;
  place.threads = threads;
  place.blocks = blocks;
  ++grid_count;

  // The order of the warps alternates, so that a missing barrier shows whichever way it races.
  for (unsigned block = 0; block < blocks.x * blocks.y; ++block) {
    place.block = {block % blocks.x, block / blocks.x};
    if (const char* fault = run_block(fibers, block % 2 == 1)) return fault;
  }
  return nullptr;
}

int64_t grids_run() {
  return grid_count;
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
