#include "comm/nccl_seam.h"

#include "base/check.h"
#include "comm/backends.h"

namespace shardwright {
namespace {

Nccl* substituted = nullptr;

}  // namespace

Nccl* Nccl::of(c10::Device device) {
  if (substituted != nullptr || device.is_cpu()) return substituted;
  if (!device.is_cuda()) {
    fail<InputError>("no back end is built in for {}: pass process groups of your own",
                     device.str());
  }
  if (Nccl* nccl = built_in_nccl()) return nccl;
  fail<InputError>(
      "this build has no back end for {}: install again with a CUDA build of torch and nvcc on "
      "the PATH",
      device.str());
}

void Nccl::substitute(Nccl* stand_in) {
  substituted = stand_in;
}

std::string describe_nccl_version(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string device_backend_version() {
  const Nccl* nccl = built_in_nccl();
  return nccl == nullptr ? "" : "nccl " + describe_nccl_version(nccl->version());
}

}  // namespace shardwright
