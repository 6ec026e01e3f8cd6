// The kernels are compiled with -fsanitize=thread, and this takes the place of that sanitizer's
// library. So the compiler reports every load and store.

#include "stand_in/kernels/tracing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <tuple>
#include <utility>

namespace stand_in {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kWordBits = 64;

/// A bit for each byte. A block's threads take turns along a row, so a list of ranges would have
/// an entry for each access.
struct Page {
  uintptr_t number = 0;
  bool is_used = false;
  std::array<uint64_t, kPageBytes / kWordBits> touched{};
};

/// The latest pages that were read, and that were written.
std::array<std::array<Page, 256>, 2> recent;
Trace trace;

void append(std::vector<Access>& runs, const Access& next) {
  const size_t distance =
      runs.empty() ? 0 : uintptr_t(next.address) - uintptr_t(runs.back().address);
  if (runs.empty() || runs.back().writes != next.writes || distance > runs.back().bytes) {
    runs.push_back(next);
  } else {
    runs.back().bytes = std::max(runs.back().bytes, distance + next.bytes);
  }
}

void flush(Page& page, bool writes) {
  if (!std::exchange(page.is_used, false)) return;
  for (size_t word = 0; word < page.touched.size(); ++word) {
    for (uint64_t bits = std::exchange(page.touched[word], 0); bits != 0;) {
      const int first = std::countr_zero(bits);
      const size_t count = std::countr_one(bits >> first);
      const uintptr_t start = page.number * kPageBytes + word * kWordBits + first;
      append(trace.accesses, {reinterpret_cast<void*>(start), count, writes});
      bits = first + count == kWordBits ? 0 : bits >> (first + count) << (first + count);
    }
  }
}

void touch(const void* address, size_t bytes, bool writes) {
  static const uintptr_t kFirst = uintptr_t(device_range().address);
  static const uintptr_t kSize = device_range().bytes;
  if (uintptr_t(address) - kFirst >= kSize) return;
  trace.bytes += bytes;
  for (uintptr_t at = uintptr_t(address), end = at + bytes; at < end;) {
    const uintptr_t number = at / kPageBytes;
    Page& page = recent[writes][number * 0x9e3779b97f4a7c15 >> 56];
    if (page.number != number) flush(page, writes);
    page.number = number;
    page.is_used = true;
    const size_t count = std::min(end - at, kWordBits - at % kWordBits);
    page.touched[at % kPageBytes / kWordBits] |= ~uint64_t{0} >> (kWordBits - count)
                                                                     << at % kWordBits;
    at += count;
  }
}

}  // namespace

Trace take_trace() {
  for (const bool writes : {false, true}) {
    for (Page& page : recent[writes]) flush(page, writes);
  }
  std::ranges::sort(trace.accesses, {},
                    [](const Access& x) { return std::tuple(x.writes, x.address); });
  Trace merged{{}, trace.bytes};
  for (const Access& access : trace.accesses) append(merged.accesses, access);
  trace = {};
  return merged;
}

#define HOOKS(size)                             \
  void __tsan_read##size(void* at) {            \
    touch(at, size, false);                     \
  }                                             \
  void __tsan_write##size(void* at) {           \
    touch(at, size, true);                      \
  }                                             \
  void __tsan_unaligned_read##size(void* at) {  \
    touch(at, size, false);                     \
  }                                             \
  void __tsan_unaligned_write##size(void* at) { \
    touch(at, size, true);                      \
  }

extern "C" {
// clang-format off
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
    // clang-format on

    void __tsan_read_range(void* at, size_t bytes) {
  touch(at, bytes, false);
}
void __tsan_write_range(void* at, size_t bytes) {
  touch(at, bytes, true);
}
char __tsan_atomic8_load(const volatile char* at, int) {
  return *at;
}  // of a static's guard
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void**) {}
void __tsan_vptr_update(void**, void*) {}

// A copy of a whole struct is a call. Clang names it from version 16 on; the linker wraps the rest.
void* __real_memmove(void*, const void*, size_t);
void* __real_memset(void*, int, size_t);

void* __wrap_memmove(void* to, const void* from, size_t bytes) {
  touch(from, bytes, false);
  touch(to, bytes, true);
  return __real_memmove(to, from, bytes);
}

void* __wrap_memset(void* to, int value, size_t bytes) {
  touch(to, bytes, true);
  return __real_memset(to, value, bytes);
}

[[gnu::alias("__wrap_memmove")]] void* __wrap_memcpy(void*, const void*, size_t);
[[gnu::alias("__wrap_memmove")]] void* __tsan_memcpy(void*, const void*, size_t);
[[gnu::alias("__wrap_memmove")]] void* __tsan_memmove(void*, const void*, size_t);
[[gnu::alias("__wrap_memset")]] void* __tsan_memset(void*, int, size_t);
}

}  // namespace stand_in
