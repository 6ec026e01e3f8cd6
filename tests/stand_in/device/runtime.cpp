// The CUDA runtime's devices and errors: eight cards of one kind.

#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <filesystem>
#include <utility>

#include "stand_in/device/device.h"
#include "stand_in/device/settings.h"

namespace {

constexpr int kDevices = 8;

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<unsigned> contexts = 0;  ///< a bit for each device

/// The operators' half needs torch, which a preloaded library must not drag into every program.
void load_operators() {
  static std::atomic<bool> loaded{false};
  if (loaded || dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  if (!loaded.exchange(true)) stand_in::load_sibling("libstand_in_aten.so");
}

template <typename T, typename Value>
cudaError_t answer(T* place, Value value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

void* stand_in::load_sibling(const char* name) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&load_operators), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename(name);
  if (void* library = dlopen(path.c_str(), RTLD_NOW)) return library;
  std::fprintf(stderr, "GPU stand-in: %s\n", dlerror());
  std::abort();
}

// A context takes hundreds of MiB on a card that is another rank's.
int stand_in::use_device() {
  load_operators();
  const unsigned own = 1U << current_device;
  if (const unsigned before = contexts.fetch_or(own); before != 0 && (before & own) == 0) {
    report_fault("a second context, on GPU " + std::to_string(current_device) +
                 " (a thread with no device of its own?)");
  }
  return current_device;
}

bool stand_in::has_context(int device) {
  return (contexts >> device & 1) != 0;
}

cudaError_t stand_in::fail(cudaError_t error) {
  return last_error = error;
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}
cudaError_t cudaPeekAtLastError() {
  return last_error;
}
cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}
cudaError_t cudaGetDeviceCount(int* count) {
  return answer(count, kDevices);
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return answer(can, 0);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int) {
  return answer(result, stand_in::settings().card);
}

cudaError_t cudaGetDevice(int* device) {
  load_operators();
  return answer(device, current_device);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return stand_in::fail(cudaErrorInvalidDevice);
  current_device = device;
  stand_in::use_device();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  std::snprintf(text, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp& card = stand_in::settings().card;
  const std::pair<cudaDeviceAttr, size_t> known[] = {
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, card.maxGridSize[1]},
      {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.sharedMemPerMultiprocessor}};
  for (const auto& [name, figure] : known) {
    if (name == attribute) return answer(value, figure);
  }
  return answer(value, 0);
}
