// Any file is refused with an InputError, or has tensors that all lie inside it.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <optional>

#include "shardwright/base/error.h"
#include "shardwright/base/safetensors.h"

namespace shardwright {
namespace {

void try_file(const std::string& bytes) {
  static const int descriptor = ::memfd_create("fuzz", 0);
  if (::ftruncate(descriptor, 0) != 0 ||
      ::pwrite(descriptor, bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    std::abort();
  }
  std::optional<SafetensorsFile> file;
  try {
    file.emplace("/proc/self/fd/" + std::to_string(descriptor));
  } catch (const InputError&) {
    return;
  }
  for (const auto& [name, stored] : file->tensors()) {
    if (file->read(name).nbytes() != stored.nbytes()) std::abort();
  }
}

/// Mends the header's length after a change to the JSON, taking that to end at the first "} ".
std::string with_fitting_length(std::string bytes) {
  const size_t brace = bytes.find("} ", sizeof(uint64_t));
  if (brace == std::string::npos) return bytes;
  const uint64_t length =
      std::min(bytes.find_first_not_of(' ', brace + 1), bytes.size()) - sizeof(uint64_t);
  std::memcpy(bytes.data(), &length, sizeof length);
  return bytes;
}

}  // namespace
}  // namespace shardwright

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  shardwright::try_file(bytes);
  shardwright::try_file(shardwright::with_fitting_length(bytes));
  return 0;
}
