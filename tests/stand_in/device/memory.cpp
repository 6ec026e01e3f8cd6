// The runtime's allocations and copies.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "stand_in/device/address_space.h"
#include "stand_in/device/fence.h"
#include "stand_in/device/settings.h"

using namespace stand_in;

namespace {

constexpr size_t kHostPageBytes = 4096;
/// Without values, a copy up to this size gives the host zeros: it may be about to read a loss.
constexpr size_t kMostZeroedBytes = 4096;

struct Pinned {
  uintptr_t end;
  bool padded;  ///< to a whole page
};

struct Memory {
  std::mutex mutex;
  std::map<const void*, Pinned> pinned;
};

/// Without values, every stretch of a large block is the same few pages, so that a host can write
/// all of a large model's offloaded state.
void* map_host_memory(size_t bytes) {
  constexpr size_t kStretchBytes = 4 << 20;
  constexpr int kOpen = PROT_READ | PROT_WRITE;
  void* block = mmap(nullptr, bytes, kOpen, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return nullptr;
  if (settings().has_values) return block;
  static const int pages = memfd_create("stand-in", MFD_CLOEXEC);
  if (ftruncate(pages, kStretchBytes) != 0) return block;
  for (size_t at = 0; at + kStretchBytes <= bytes; at += kStretchBytes) {
    if (mmap(static_cast<char*>(block) + at, kStretchBytes, kOpen,
             MAP_SHARED | MAP_FIXED | MAP_POPULATE, pages, 0) == MAP_FAILED)
      return nullptr;
  }
  return block;
}

std::optional<Pinned> pinned_block(const void* address) {
  Memory& memory = the<Memory>();
  const std::lock_guard lock(memory.mutex);
  auto block = memory.pinned.upper_bound(address);
  if (block == memory.pinned.begin()) return {};
  --block;
  return uintptr_t(address) < block->second.end ? std::optional(block->second) : std::nullopt;
}

cudaError_t pin(void* address, size_t bytes, bool padded) {
  const std::lock_guard lock(the<Memory>().mutex);
  the<Memory>().pinned[address] = {uintptr_t(address) + bytes, padded};
  return cudaSuccess;
}

bool is_pageable(const void* address) {
  return !is_device_memory(address) && !pinned_block(address);
}

}  // namespace

Access stand_in::pinned_pages_of(Access access) {
  const auto block = pinned_block(access.address);
  if (!block) return {};
  const uintptr_t first = round_up(uintptr_t(access.address), kHostPageBytes);
  uintptr_t end = uintptr_t(access.address) + access.bytes;
  // torch rounds a size up to a power of two, so this is all of a small block's tensor.
  const bool is_whole = first == uintptr_t(access.address) && 2 * access.bytes > block->end - first;
  const bool reaches_end = end == block->end || (is_whole && block->end - first <= kHostPageBytes);
  end = block->padded && reaches_end ? round_up(end, kHostPageBytes) : end - end % kHostPageBytes;
  return {reinterpret_cast<void*>(first), std::max(first, end) - first, access.writes};
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  use_device();
  if (capture_forbids_unsafe_calls()) return fail(cudaErrorStreamCaptureUnsupported);
  bytes = round_up(bytes, kPageBytes);
  *address = reserve_addresses(bytes);
  if (*address == nullptr || !charge(bytes)) return fail(cudaErrorMemoryAllocation);
  map_addresses(*address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (address == nullptr) return cudaSuccess;
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  const size_t freed = unmap_addresses(address, 1);
  refund(freed);
  return freed > 0 ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  use_device();
  *total = settings().card.totalGlobalMem;
  *free = *total - bytes_in_use();
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  return pin(address, bytes, false);
}

cudaError_t cudaHostUnregister(void* address) {
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  const std::lock_guard lock(the<Memory>().mutex);
  return the<Memory>().pinned.erase(address) ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (capture_forbids_unsafe_calls()) return fail(cudaErrorStreamCaptureUnsupported);
  use_device();
  *address = map_host_memory(bytes);
  return *address != nullptr ? pin(*address, bytes, true) : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* address) {
  const std::optional<Pinned> block = pinned_block(address);
  const cudaError_t error = cudaHostUnregister(address);
  if (block && error == cudaSuccess) munmap(address, block->end - uintptr_t(address));
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (pinned_block(address)) attributes->type = cudaMemoryTypeHost;
  if (is_device_memory(address)) attributes->type = cudaMemoryTypeDevice;
  return cudaGetDevice(&attributes->device);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (Rehearsal::current() != nullptr && !is_device_memory(to)) throw NeedsValues{};
  if (!settings().has_values && !is_device_memory(to) && bytes <= kMostZeroedBytes) {
    std::memset(to, 0, bytes);
  }
  Work copy{"cudaMemcpyAsync", {}, [=] { std::memmove(to, from, bytes); }};
  if (!is_pageable(from)) copy.accesses.push_back({from, bytes, false});
  if (!is_pageable(to)) copy.accesses.push_back({to, bytes, true});
  submit(stream, std::move(copy));
  return is_pageable(to) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  submit(stream, {"cudaMemsetAsync", {{to, bytes, true}}, [=] { std::memset(to, value, bytes); }});
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}
