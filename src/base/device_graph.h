#pragma once

#include <c10/core/Device.h>

#include <functional>

namespace shardwright {

/// Records the device work that `work` queues, without running it, and returns a function that
/// queues it all again in one launch. The current stream must not be the default one. `work` may
/// not wait for the device, and what it reads from outside must stay where it is.
///
/// For a device without graphs, such as the CPU, the result is `work` itself.
std::function<void()> record_graph(c10::Device device, std::function<void()> work);

/// Whether some thread is inside record_graph(). An event that is recorded meanwhile is part of
/// the graph, and cannot be timed or asked about.
bool is_recording_graph();

}  // namespace shardwright
