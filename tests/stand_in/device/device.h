#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <vector>

/// What the parts of the stand-in ask of each other.
namespace stand_in {

struct Access {
  const void* address;
  size_t bytes;
  bool writes;
};

/// One kernel, copy or collective. `run` must own what it needs: a graph runs it again later.
struct Work {
  std::string name;
  std::vector<Access> accesses;
  std::function<void()> run;
  int launches = 1;
  double flop = 0;
  /// For a kernel of ours, whose accesses only a run can tell: the bytes that it loads and stores.
  std::function<size_t()> estimate_bytes;
};

/// Checks `work` for races and runs it now, or adds it to the graph that `stream` is capturing.
void submit(cudaStream_t stream, Work work);

/// For a running Work that learns its accesses only as it runs.
void add_late_accesses(std::vector<Access> accesses);

/// While one lives, this thread's device work is counted and dropped. That lets torch's real CUDA
/// host code check its arguments and allocate its results.
struct Rehearsal {
  Rehearsal();
  ~Rehearsal();
  static Rehearsal* current();

  int dropped = 0;
};

/// Thrown through a rehearsal that reads the device, as nonzero() does to learn its result's size.
struct NeedsValues {};

/// Work that only a GPU could do. Throws unless it is rehearsed, so that no result is garbage.
void submit_opaque(const char* name);

/// All addresses that the devices may ever use, allocated or not.
Access device_range();
bool is_device_memory(const void* address);
bool is_allocated(const void* address);

/// Tells the race check that the caching allocator has handed out this block.
void note_allocation(const void* address, size_t bytes);

/// Whether a capture forbids this thread calls such as cudaMalloc.
bool capture_forbids_unsafe_calls();

/// This thread's device, for a call that makes a context there if there is none.
int use_device();
bool has_context(int device);

/// Returns `error`, and keeps it for cudaGetLastError().
cudaError_t fail(cudaError_t error);

/// A mistake that a GPU would not have pointed out. Aborts, unless the settings say to keep going.
void report_fault(const std::string& message);

/// Opens one of the stand-in's other libraries, which lie beside this one.
void* load_sibling(const char* name);

/// Never destroyed, and made on first use: torch calls in before and after our own statics live.
template <typename T>
T& the() {
  static T* const instance = new T;
  return *instance;
}

}  // namespace stand_in
