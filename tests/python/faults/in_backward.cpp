// Preloaded into ranks, this strikes one of them as it allocates a tensor in a backward pass.
//
// FAULT is "throw", "kill" or "pause". It hits FAULT_RANK once the path FAULT_AFTER exists, and
// only if the file FAULT_MARK can be created, so once for each name.

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

namespace torch::autograd {
[[gnu::weak]] int get_current_graph_task_id();  // -1 outside a backward pass
}

namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Preloaded libraries are set up last, so this is false while the others cannot be called yet.
const bool kIsVictim = variable("RANK") == variable("FAULT_RANK");

bool strikes_now() {
  if (!kIsVictim || torch::autograd::get_current_graph_task_id() < 0) return false;
  if (::access(std::getenv("FAULT_AFTER"), F_OK) != 0) return false;
  const int mark = ::open(std::getenv("FAULT_MARK"), O_CREAT | O_EXCL | O_WRONLY, 0600);
  return mark >= 0 && ::close(mark) == 0;
}

}  // namespace

extern "C" void* __libc_malloc(size_t size);  // NOLINT(*-identifier*)

extern "C" void* malloc(size_t size) noexcept {
  constexpr size_t kSmallestTensor = 2048;
  if (size >= kSmallestTensor && strikes_now()) {
    if (variable("FAULT") == "throw") return nullptr;
    std::raise(variable("FAULT") == "kill" ? SIGKILL : SIGSTOP);
  }
  return __libc_malloc(size);
}
