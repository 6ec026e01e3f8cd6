#include "base/device_graph.h"

namespace shardwright {

std::function<void()> record_graph(c10::Device /*device*/, std::function<void()> work) {
  return work;
}

bool is_recording_graph() {
  return false;
}

}  // namespace shardwright
