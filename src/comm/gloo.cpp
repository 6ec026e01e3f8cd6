#define USE_C10D_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "comm/backends.h"

namespace shardwright {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const World& members) {
  // The default options honour GLOO_SOCKET_IFNAME.
  auto options = c10d::ProcessGroupGloo::Options::create_default(members.timeout);
  return c10::make_intrusive<c10d::ProcessGroupGloo>(members.store, members.rank, members.size,
                                                     std::move(options));
}

}  // namespace shardwright
