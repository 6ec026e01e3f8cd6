#pragma once

#include "stand_in/device/races.h"

/// Makes the host fault where it must not reach: in device memory, and in pinned memory that a
/// copy may still be using.
namespace stand_in {

/// While one lives, all memory can be touched.
struct OpenMemory {
  OpenMemory();
  ~OpenMemory();
};

/// `bytes` only ever grows.
void fence_device_memory(void* base, size_t bytes);

/// Until the host's clock has reached `tick` of `stream`.
void fence_pinned_memory(Access access, size_t stream, uint64_t tick);
void lift_fences(const Clock& host);

/// The whole pages of an access. They include the padding of a block that it reaches the end of.
Access pinned_pages_of(Access access);

}  // namespace stand_in
