#pragma once

#include "ops/emulation/device.h"

namespace stand_in {

struct Work;

/// A launch of a kernel that nvcc compiled from one of our .cu files.
struct OwnLaunch {
  const char* mangled_name;
  shardwright::emulation::Grid grid;
  void** arguments;
};

/// Makes `work` run the same kernel as the host's compiler built it.
extern "C" [[gnu::visibility("default")]] void stand_in_own_kernel(const OwnLaunch& launch,
                                                                   Work& work);

}  // namespace stand_in
