#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace shardwright::checkpoint {

constexpr size_t kChecksumDigits = 16;

/// XXH3, 64 bits, seed 0.
uint64_t checksum(std::span<const std::byte> bytes);
uint64_t checksum(std::string_view text);

std::string to_hex(uint64_t checksum);
/// Throws Error for anything that to_hex() does not give.
uint64_t from_hex(std::string_view digits);

}  // namespace shardwright::checkpoint
