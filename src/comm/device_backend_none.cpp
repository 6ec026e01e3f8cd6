#include "base/check.h"
#include "comm/backends.h"

namespace shardwright {

c10::intrusive_ptr<c10d::Backend> make_device_backend(const World& members) {
  fail<InputError>(
      "this build has no back end for {}: install again with a CUDA build of torch and nvcc on "
      "the PATH",
      members.device.str());
}

std::string device_backend_version() {
  return {};
}

}  // namespace shardwright
