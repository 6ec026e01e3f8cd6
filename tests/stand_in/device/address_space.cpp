#include "stand_in/device/address_space.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "stand_in/device/fence.h"
#include "stand_in/device/settings.h"

namespace stand_in {
namespace {

/// An expandable segment reserves more than the card has, for each stream and each graph.
constexpr size_t kRangeBytes = size_t{1} << 45;
/// Beyond this, a fresh mapping stays untouched and costs nothing.
constexpr size_t kPoisonedBytes = 20 << 20;

struct Range {
  Range() {
    void* any = mmap(nullptr, kRangeBytes + kPageBytes, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    base = reinterpret_cast<char*>(round_up(uintptr_t(any), kPageBytes));
    // Opening the fence visits every page, so they should be few.
    if (settings().has_values) madvise(base, kRangeBytes, MADV_HUGEPAGE);
  }

  char* base;
  std::mutex mutex;
  size_t top = 0;
  size_t in_use = 0;
  std::map<const char*, size_t> mapped;
};

}  // namespace

Access device_range() {
  return {the<Range>().base, kRangeBytes, true};
}

bool is_device_memory(const void* address) {
  return uintptr_t(address) - uintptr_t(the<Range>().base) < kRangeBytes;
}

bool is_allocated(const void* address) {
  Range& range = the<Range>();
  const std::lock_guard lock(range.mutex);
  const auto after = range.mapped.upper_bound(static_cast<const char*>(address));
  return after != range.mapped.begin() &&
         address < std::prev(after)->first + std::prev(after)->second;
}

void* reserve_addresses(size_t bytes) {
  Range& range = the<Range>();
  const std::lock_guard lock(range.mutex);
  if (range.top + bytes > kRangeBytes) return nullptr;
  char* const address = range.base + range.top;
  range.top += round_up(bytes, kPageBytes);
  fence_device_memory(range.base, range.top);
  return address;
}

bool charge(size_t bytes) {
  const std::lock_guard lock(the<Range>().mutex);
  if (the<Range>().in_use + bytes > settings().card.totalGlobalMem) return false;
  the<Range>().in_use += bytes;
  return true;
}

void refund(size_t bytes) {
  const std::lock_guard lock(the<Range>().mutex);
  the<Range>().in_use -= bytes;
}

size_t bytes_in_use() {
  const std::lock_guard lock(the<Range>().mutex);
  return the<Range>().in_use;
}

void map_addresses(void* address, size_t bytes) {
  if (settings().has_values) {
    const OpenMemory open;
    std::memset(address, 0xff, std::min(bytes, kPoisonedBytes));
  }
  const std::lock_guard lock(the<Range>().mutex);
  the<Range>().mapped[static_cast<char*>(address)] = bytes;
}

size_t unmap_addresses(void* address, size_t bytes) {
  Range& range = the<Range>();
  const std::lock_guard lock(range.mutex);
  const char* const start = static_cast<char*>(address);
  size_t freed = 0;
  for (auto block = range.mapped.lower_bound(start);
       block != range.mapped.end() && block->first < start + bytes;
       block = range.mapped.erase(block)) {
    madvise(const_cast<char*>(block->first), block->second, MADV_DONTNEED);
    freed += block->second;
  }
  return freed;
}

}  // namespace stand_in
