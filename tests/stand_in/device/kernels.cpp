// Launches of kernels that nvcc compiled. Their machine code never runs: torch's are rehearsed, and
// ours give way to the copies in kernels/.

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "stand_in/device/device.h"
#include "stand_in/device/settings.h"
#include "stand_in/kernels/own_kernel.h"

using namespace stand_in;

namespace {

constexpr size_t kSharedBytesUnasked = 48 << 10;

struct Kernel {
  const char* name;
  const void* binary;
  size_t most_shared_bytes = kSharedBytesUnasked;
};

struct Kernels {
  std::mutex mutex;
  std::unordered_map<const void*, Kernel> by_address;
};

thread_local Rehearsal* rehearsal = nullptr;
thread_local cudaLaunchConfig_t pushed;

Kernel& kernel_at(const void* address) {
  const std::lock_guard lock(the<Kernels>().mutex);
  return the<Kernels>().by_address.at(address);
}

template <typename T>
T field(const void* record, size_t offset) {
  T value;
  std::memcpy(static_cast<void*>(&value), static_cast<const char*>(record) + offset, sizeof(T));
  return value;
}

/// The newest architecture in a kernel's fat binary that the card can run, or 0. That is machine
/// code of its own major version, or PTX of any before it.
int architecture_of(const Kernel& kernel) {
  constexpr uint16_t kPtx = 1;
  const int own = settings().card.major * 10 + settings().card.minor;
  const char* const header = field<const char*>(kernel.binary, 8);
  const char* image = header + field<uint16_t>(header, 6);
  int best = 0;
  for (const char* end = image + field<uint64_t>(header, 8); image < end;
       image += field<uint32_t>(image, 4) + field<uint64_t>(image, 8)) {
    const int architecture = field<int>(image, 28);
    const bool fits = field<uint16_t>(image, 0) == kPtx || architecture / 10 == own / 10;
    if (fits && architecture <= own) best = std::max(best, architecture);
  }
  return best;
}

cudaError_t launch(const void* address, const cudaLaunchConfig_t& config, void** arguments) {
  use_device();
  const Kernel& kernel = kernel_at(address);
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  const size_t threads = size_t{block.x} * block.y * block.z;
  if (threads == 0 || threads > 1024 || grid.x == 0 || grid.y - 1 >= 65535 || grid.z - 1 >= 65535) {
    return fail(cudaErrorInvalidConfiguration);
  }
  if (config.dynamicSmemBytes > kernel.most_shared_bytes) return fail(cudaErrorInvalidValue);
  if (architecture_of(kernel) == 0) return fail(cudaErrorNoKernelImageForDevice);
  if (rehearsal != nullptr || std::strstr(kernel.name, "shardwright") == nullptr) {
    submit_opaque(kernel.name);
    return cudaSuccess;
  }
  static auto* const make_work = reinterpret_cast<decltype(&stand_in_own_kernel)>(
      dlsym(load_sibling("libstand_in_kernels.so"), "stand_in_own_kernel"));
  Work work;
  make_work(
      {kernel.name, {{grid.x, grid.y}, {block.x, block.y}, config.dynamicSmemBytes}, arguments},
      work);
  submit(config.stream, std::move(work));
  return cudaSuccess;
}

}  // namespace

Rehearsal::Rehearsal() {
  rehearsal = this;
}
Rehearsal::~Rehearsal() {
  rehearsal = nullptr;
}
Rehearsal* Rehearsal::current() {
  return rehearsal;
}

void stand_in::submit_opaque(const char* name) {
  if (rehearsal == nullptr) {
    throw std::runtime_error(std::string("the GPU stand-in cannot compute ") + name);
  }
  ++rehearsal->dropped;
}

extern "C" {

void** __cudaRegisterFatBinary(void* binary) {
  return static_cast<void**>(binary);
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void** binary, const char* kernel, char*, const char* name) {
  const std::lock_guard lock(the<Kernels>().mutex);
  the<Kernels>().by_address[kernel] = {name, static_cast<void*>(binary)};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

}  // extern "C"

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  return launch(kernel, {grid, block, shared, stream, nullptr, 0}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return launch(kernel, *config, arguments);
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (size_t(value) > settings().card.sharedMemPerBlockOptin) return fail(cudaErrorInvalidValue);
  kernel_at(kernel).most_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  use_device();
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = architecture_of(kernel_at(kernel));
  return attributes->ptxVersion > 0 ? cudaSuccess : fail(cudaErrorNoKernelImageForDevice);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}
