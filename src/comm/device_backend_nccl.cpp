#define USE_C10D_NCCL
// torch 2.16 ships the header of its second NCCL back end alone.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using TorchNccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using TorchNccl = c10d::nccl2::ProcessGroupNCCL;
#endif

#include <dlfcn.h>

#include "comm/nccl_seam.h"

namespace shardwright {
namespace {

/// At its own timeout the back end aborts the process, so the watchdog must have spoken by then.
constexpr auto kTimeForDiagnosis = std::chrono::seconds(30);

/// From the NCCL that torch has loaded. Null if it lacks `name`, or is linked into torch.
template <typename Function>
Function* find_function(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, name));
}

class TorchsNccl final : public Nccl {
 public:
  int version() const override {
    int loaded = NCCL_VERSION_CODE;
    if (auto* get_version = find_function<ncclResult_t(int*)>("ncclGetVersion")) {
      get_version(&loaded);
    }
    return std::min(loaded, NCCL_VERSION_CODE);
  }

  c10::intrusive_ptr<c10d::Backend> connect(const World& members,
                                            [[maybe_unused]] bool collnet) override {
    // High priority, so that a collective's kernel gets onto a GPU that compute keeps full.
    auto options = TorchNccl::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = members.timeout + kTimeForDiagnosis;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
    if (collnet) options->config.collnetEnable = 1;
#endif
    auto backend = c10::make_intrusive<TorchNccl>(members.store, members.rank, members.size,
                                                  std::move(options));
    // Connecting now keeps a failure at start-up, and coalesced calls need a live communicator.
    backend->eagerConnectSingleDevice(members.device);
    return backend;
  }

  bool reload_log_settings() override {
    for (const char* name : {"ncclResetDebugInitInternal", "ncclResetDebugInit"}) {
      if (auto* reset = find_function<void()>(name)) {
        reset();
        return true;
      }
    }
    return false;
  }
};

}  // namespace

Nccl* built_in_nccl() {
  static TorchsNccl nccl;
  return &nccl;
}

}  // namespace shardwright
