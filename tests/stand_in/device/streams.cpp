// Streams, events and graphs. Work runs at once, but is only taken for done when the program has
// made sure of it: the slowest GPU that CUDA allows. Streams are non-blocking, as all of torch's
// are.

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "stand_in/device/fence.h"
#include "stand_in/device/log.h"
#include "stand_in/device/settings.h"

using namespace stand_in;
using Time = std::chrono::steady_clock;

struct CUgraph_st {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  CUstream_st* origin;
  cudaError_t error = cudaSuccess;
  History history;  ///< of races between its own branches
  std::vector<Work> nodes;
};

struct CUgraphExec_st {
  std::vector<Work> nodes;
};

struct CUstream_st {
  size_t id;
  int device;
  int priority;
  Clock clock;
  CUgraph_st* capture = nullptr;
};

struct CUevent_st {
  Clock clock;
  Time::time_point time;
  unsigned long long capture_id = 0;
};

namespace {

/// A query is answered "done" when no work has come for this long, so that polling loops end.
constexpr auto kIdleTime = std::chrono::milliseconds(500);

struct State {
  std::mutex mutex;
  std::list<CUstream_st> streams;
  std::map<int, CUstream_st*> default_streams;
  std::map<unsigned long long, CUgraph_st*> captures;
  unsigned long long captures_begun = 0;
  Clock host;
  History history;
  std::atomic<int> running = 0;
  std::atomic<Time::time_point> last_work;
};

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

/// The state, locked.
class Device {
 public:
  State* operator->() const { return &state_; }

  CUstream_st& new_stream(int priority) const {
    return state_.streams.emplace_back(CUstream_st{state_.streams.size(), device_, priority});
  }

  CUstream_st& stream(cudaStream_t handle) const {
    if (handle != nullptr && handle != cudaStreamLegacy) return *handle;
    CUstream_st*& stream = state_.default_streams[device_];
    return *(stream != nullptr ? stream : stream = &new_stream(0));
  }

  bool owns(const CUstream_st& stream) const { return stream.device == device_; }

  void block_until(const Clock& clock) const {
    if (!state_.host.covers(clock)) count_event("host wait");
    wait_for(clock);
  }

  void wait_for(const Clock& clock) const {
    state_.host.join(clock);
    lift_fences(state_.host);
  }

  cudaError_t query(const Clock& clock) const {
    const bool idle = state_.running == 0 && Time::now() - state_.last_work.load() > kIdleTime;
    if (idle) wait_for(clock);
    return state_.host.covers(clock) ? cudaSuccess : cudaErrorNotReady;
  }

  /// Fails the call, and the capture with it.
  static cudaError_t spoil(CUgraph_st* capture, cudaError_t error) {
    if (capture != nullptr) capture->error = cudaErrorStreamCaptureInvalidated;
    return fail(error);
  }

  CUgraph_st* capture_of(cudaEvent_t event) const {
    const auto found = state_.captures.find(event->capture_id);
    return found == state_.captures.end() ? nullptr : found->second;
  }

 private:
  const int device_ = use_device();
  State& state_ = the<State>();
  const std::lock_guard<std::mutex> lock_{state_.mutex};
};

/// Marks the work that this thread is running.
struct Running : OpenMemory {
  static inline thread_local const Running* here = nullptr;
  const std::string& name;
  size_t stream;
  Clock clock;

  Running(const std::string& name, const CUstream_st& stream)
      : name(name), stream(stream.id), clock(stream.clock) {
    here = this;
    ++the<State>().running;
  }

  ~Running() {
    the<State>().last_work = Time::now();
    --the<State>().running;
  }
};

void run_or_capture(cudaStream_t handle, Work work, bool launched) {
  std::optional<Running> running;
  {
    const Device device;
    CUstream_st& stream = device.stream(handle);
    if (!device.owns(stream)) report_fault(work.name + " is queued on another GPU's stream");
    stream.clock.join(device->host);
    stream.clock.tick(stream.id);
    History& history = stream.capture ? stream.capture->history : device->history;
    if (settings().has_values) history.add(work, stream.id, stream.clock);
    if (stream.capture) return stream.capture->nodes.push_back(std::move(work));
    device->last_work = Time::now();
    if (settings().has_values) {
      for (const Access& access : work.accesses) {
        if (!is_device_memory(access.address))
          fence_pinned_memory(access, stream.id, stream.clock.at(stream.id));
      }
      running.emplace(work.name, stream);
    }
  }
  if (running) work.run();
  count_work(work, launched);
}

}  // namespace

void stand_in::submit(cudaStream_t stream, Work work) {
  if (Rehearsal::current() != nullptr) return submit_opaque("");
  run_or_capture(stream, std::move(work), /*launched=*/true);
}

void stand_in::add_late_accesses(std::vector<Access> accesses) {
  const Running& running = *Running::here;
  Device()->history.add({running.name, std::move(accesses)}, running.stream, running.clock);
}

void stand_in::note_allocation(const void* address, size_t bytes) {
  const Device device;
  device->history.note_allocation(address, bytes);
  for (const auto& [id, capture] : device->captures)
    capture->history.note_allocation(address, bytes);
}

bool stand_in::capture_forbids_unsafe_calls() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  const Device device;
  for (const auto& [id, capture] : device->captures) {
    if (capture->mode == cudaStreamCaptureModeRelaxed) continue;
    const bool global =
        capture->mode == cudaStreamCaptureModeGlobal && thread_mode == capture->mode;
    if (global || capture->thread == std::this_thread::get_id()) {
      return Device::spoil(capture, cudaErrorStreamCaptureUnsupported);
    }
  }
  return false;
}

cudaError_t cudaDeviceSynchronize() {
  const Device device;
  for (const CUstream_st& stream : device->streams) {
    if (stream.capture) return Device::spoil(stream.capture, cudaErrorStreamCaptureUnsupported);
  }
  Clock all;
  for (const CUstream_st& stream : device->streams) all.join(stream.clock);
  device.block_until(all);
  return cudaSuccess;
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = &Device().new_stream(priority);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) {
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = Device().stream(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  if (capture_forbids_unsafe_calls()) return cudaErrorStreamCaptureUnsupported;
  const Device device;
  const CUstream_st& stream = device.stream(handle);
  if (stream.capture) return Device::spoil(stream.capture, cudaErrorStreamCaptureUnsupported);
  device.block_until(stream.clock);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const Device device;
  const CUstream_st& stream = device.stream(handle);
  if (stream.capture) return Device::spoil(stream.capture, cudaErrorStreamCaptureUnsupported);
  return device.query(stream.clock);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  const Device device;
  CUstream_st& stream = device.stream(handle);
  CUgraph_st* const capture = device.capture_of(event);
  const bool recorded = event->time != Time::time_point();
  if (stream.capture && recorded && stream.capture != capture) {
    return Device::spoil(stream.capture, cudaErrorStreamCaptureIsolation);
  }
  if (capture && &stream != handle) return Device::spoil(capture, cudaErrorStreamCaptureImplicit);
  if (capture) stream.capture = capture;
  stream.clock.join(event->clock);
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Device device;
  const CUstream_st& stream = device.stream(handle);
  *event = {stream.clock, Time::now(), stream.capture ? stream.capture->id : 0};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (capture_forbids_unsafe_calls()) return cudaErrorStreamCaptureUnsupported;
  const Device device;
  if (event->capture_id) return Device::spoil(device.capture_of(event), cudaErrorCapturedEvent);
  device.block_until(event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (capture_forbids_unsafe_calls()) return cudaErrorStreamCaptureUnsupported;
  const Device device;
  if (event->capture_id) return Device::spoil(device.capture_of(event), cudaErrorCapturedEvent);
  return device.query(event->clock);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  for (cudaEvent_t event : {start, end}) {
    if (const cudaError_t error = cudaEventQuery(event)) return error;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const Device device;
  CUstream_st& stream = device.stream(handle);
  if (&stream != handle) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream.capture) return fail(cudaErrorIllegalState);
  const unsigned long long id = ++device->captures_begun;
  device->captures[id] = stream.capture =
      new CUgraph_st{id, mode, std::this_thread::get_id(), handle};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const Device device;
  *graph = nullptr;
  CUgraph_st* const ending = device.stream(handle).capture;
  if (ending == nullptr) return fail(cudaErrorIllegalState);
  if (ending->origin != handle) return fail(cudaErrorStreamCaptureUnmatched);
  std::unique_ptr<CUgraph_st> capture(ending);
  device->captures.erase(capture->id);
  for (CUstream_st& stream : device->streams) {
    if (stream.capture != ending) continue;
    stream.capture = nullptr;
    const bool joined = handle->clock.at(stream.id) == stream.clock.at(stream.id);
    if (!joined && !capture->error) capture->error = cudaErrorStreamCaptureUnjoined;
  }
  if (capture->error) return fail(capture->error);
  *graph = capture.release();
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  const Device device;
  CUgraph_st* const capture = device.stream(handle).capture;
  *status = !capture         ? cudaStreamCaptureStatusNone
            : capture->error ? cudaStreamCaptureStatusInvalidated
                             : cudaStreamCaptureStatusActive;
  if (capture && id) *id = capture->id;
  if (graph) *graph = capture;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long) {
  *result = new CUgraphExec_st{graph->nodes};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  count_event("cudaGraphLaunch", 1);
  for (const Work& node : graph->nodes) run_or_capture(stream, node, /*launched=*/false);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return cudaSuccess;
}
