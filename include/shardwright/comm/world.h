#pragma once

#include <c10/core/Device.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace shardwright {

constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::minutes(10);

/// What the launcher told this process.
struct LaunchVariables {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  std::string address;  ///< of the store; empty for a process that was started alone
  int port = 0;
  bool launcher_owns_store = false;

  using Lookup = std::function<std::optional<std::string>(const std::string&)>;

  /// Reads torchrun's variables, else Slurm's; with neither, this process is the only rank.
  /// Throws InputError, naming what is missing, if a set is only half there.
  static LaunchVariables read(const Lookup& lookup);
  static LaunchVariables from_environment();
};

/// This process's place among the job's ranks, and the store through which they meet.
struct World {
  int rank = 0;
  int size = 1;
  c10::Device device = c10::kCPU;
  c10::intrusive_ptr<c10d::Store> store;                ///< may be null when size is 1
  std::chrono::milliseconds timeout = kDefaultTimeout;  ///< the deadline of every wait

  /// Joins the job that the environment describes, and makes this rank's device the current one.
  /// Every rank calls it.
  static World join(c10::DeviceType device_type = c10::kCPU,
                    std::chrono::milliseconds timeout = kDefaultTimeout);
};

}  // namespace shardwright
