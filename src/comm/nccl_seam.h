#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "shardwright/comm/world.h"

namespace shardwright {

/// All that a mesh asks of NCCL beyond c10d's interface, so that tests can stand in for it.
class Nccl {
 public:
  /// Null for the CPU. Throws InputError for a device that this build has no back end for.
  static Nccl* of(c10::Device device);
  /// Until it is called with null, of() gives `stand_in` for any device.
  static void substitute(Nccl* stand_in);

  virtual ~Nccl() = default;

  /// As NCCL counts: 2.28.9 is 22809. The older of the header's and the library's.
  virtual int version() const = 0;
  /// Returns with a live communicator. `members` describes the group alone. `collnet` is that
  /// communicator's own setting, for which NCCL must be 2.27 or newer.
  virtual c10::intrusive_ptr<c10d::Backend> connect(const World& members, bool collnet) = 0;
  /// Has NCCL read NCCL_DEBUG and its kin again. False if it cannot, as before 2.24.
  virtual bool reload_log_settings() = 0;
};

/// Null in a build without CUDA.
Nccl* built_in_nccl();

/// Such as "2.28.9".
std::string describe_nccl_version(int version);

}  // namespace shardwright
