#pragma once

#include "stand_in/device/device.h"

namespace stand_in {

/// What kernels have loaded from device memory and stored to it.
struct Trace {
  std::vector<Access> accesses;  ///< each byte once
  size_t bytes = 0;              ///< each byte as often as it was asked for
};

/// Since the last call. One thread at a time.
Trace take_trace();

}  // namespace stand_in
