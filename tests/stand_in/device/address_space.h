#pragma once

#include <cstddef>

/// Device memory is one range of host memory. No address in it is reserved twice.
namespace stand_in {

constexpr size_t kPageBytes = 2 << 20;

constexpr size_t round_up(size_t bytes, size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

/// Null if the range is used up.
void* reserve_addresses(size_t bytes);

/// Takes from the card's memory, or returns false if it has too little.
bool charge(size_t bytes);
void refund(size_t bytes);
size_t bytes_in_use();

/// Makes reserved addresses usable. They read as NaN.
void map_addresses(void* address, size_t bytes);
/// Undoes the mappings that start in this range, and returns their size.
size_t unmap_addresses(void* address, size_t bytes);

}  // namespace stand_in
