#include "checkpoint/checksum.h"

// With no more than the baseline's SSE2 or NEON, XXH3 keeps up with main memory.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/check.h"

static_assert(XXH_VERSION_NUMBER >= 800, "XXH3's values are stable from xxHash 0.8 on");

namespace shardwright::checkpoint {

uint64_t checksum(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

uint64_t checksum(std::string_view text) {
  return checksum(std::as_bytes(std::span(text)));
}

std::string to_hex(uint64_t checksum) {
  return fmt::format("{:016x}", checksum);
}

uint64_t from_hex(std::string_view digits) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  if (digits.size() != kChecksumDigits || digits.find_first_not_of(kDigits) != digits.npos) {
    fail("a checksum is not {} hexadecimal digits", kChecksumDigits);
  }
  uint64_t value = 0;
  for (const char digit : digits) value = value << 4 | kDigits.find(digit);
  return value;
}

}  // namespace shardwright::checkpoint
