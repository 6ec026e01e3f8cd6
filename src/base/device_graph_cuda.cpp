#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>

#include <atomic>

#include "base/device_graph.h"

namespace shardwright {
namespace {

std::atomic<bool> recording{false};

}  // namespace

std::function<void()> record_graph(c10::Device device, std::function<void()> work) {
  if (!device.is_cuda()) return work;
  // A graph has a memory pool of its own, which needs the room that earlier steps left cached.
  c10::cuda::CUDACachingAllocator::emptyCache();
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  recording = true;
  const auto ends = c10::make_scope_exit([] { recording = false; });
  // In the global mode, a save that another thread is writing would spoil the capture.
  graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  work();
  graph->capture_end();
  return [graph] { graph->replay(); };
}

bool is_recording_graph() {
  return recording;
}

}  // namespace shardwright
