#define USE_C10D_NCCL
// torch 2.16 ships the header of its second NCCL back end alone.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using TorchNccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using TorchNccl = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "base/check.h"
#include "comm/backends.h"

namespace shardwright {

c10::intrusive_ptr<c10d::Backend> make_device_backend(const World& members) {
  if (!members.device.is_cuda()) {
    fail<InputError>("no back end is built in for {}: pass process groups of your own",
                     members.device.str());
  }
  // High priority, so that a collective's kernel gets onto a GPU that compute keeps full.
  auto options = TorchNccl::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = members.timeout;
  auto backend =
      c10::make_intrusive<TorchNccl>(members.store, members.rank, members.size, std::move(options));
  // Connecting now keeps a failure at start-up, and coalesced calls need a live communicator.
  backend->eagerConnectSingleDevice(members.device);
  return backend;
}

std::string device_backend_version() {
  return fmt::format("nccl {}.{}.{}", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
}

}  // namespace shardwright
