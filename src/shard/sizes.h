#pragma once

#include <cstdint>

/// The sizes that lay out the engine's messages, which the memory plan follows too.
namespace shardwright {

/// Where a parameter's part of a flat gradient may start, in elements.
constexpr int64_t kSlotAlignment = 32;

/// A smaller shard shares a message with others. Below 256 KiB, a Gloo message costs more than the
/// copy. NCCL launches a unit's messages as one, but each still takes its own trip round the ranks,
/// which is not worth it for a norm or a bias.
constexpr int64_t least_bytes_sent_alone(bool point_to_point) {
  return point_to_point ? 256 << 10 : 16 << 10;
}

}  // namespace shardwright
