#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <filesystem>
#include <optional>

/// Settings and readings of a rank's own process. A library must never make these settings for a
/// user's program.
namespace shardwright {

/// Keeps freed memory in the process. Otherwise every large tensor is mapped, faulted in page by
/// page, and unmapped again, at every step.
void cache_host_allocations();

/// Has the kernel kill this process when its launcher dies, and kills it if that has happened.
void die_with_launcher(int launcher_pid);

/// From now on, SIGTERM, SIGINT and SIGUSR1 only make stop_was_signalled() true. The launcher
/// starts a rank with them blocked, so one that came earlier counts too.
void catch_stop_signals();
bool stop_was_signalled();

/// The figure after `key` in a file such as /proc/meminfo.
std::optional<int64_t> proc_bytes(const std::filesystem::path& file, std::string_view key);

/// The resident set's peak on CPU, else the peak of the device's allocator.
int64_t peak_memory_bytes(c10::Device device);

/// The same with the blocks that a device's allocator keeps for later.
int64_t peak_reserved_bytes(c10::Device device);

/// Seconds on a clock that never jumps.
inline double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace shardwright
