#include "stand_in/device/fence.h"

#include <signal.h>
#include <sys/mman.h>

#include <mutex>

namespace stand_in {
namespace {

struct sigaction earlier_handler;

struct Fences {
  struct Pinned : Access {
    size_t stream;
    uint64_t tick;
  };

  Fences();

  void apply() const {
    set(device, openers > 0 ? kOpen : PROT_NONE);
    for (const bool writes : {false, true}) {
      for (const Pinned& pages : pinned) {
        if (pages.writes == writes)
          set(pages, openers > 0 ? kOpen : writes ? PROT_NONE : PROT_READ);
      }
    }
  }

  static void set(const Access& pages, int protection) {
    mprotect(const_cast<void*>(pages.address), pages.bytes, protection);
  }

  static constexpr int kOpen = PROT_READ | PROT_WRITE;
  std::mutex mutex;
  int openers = 0;
  Access device{};
  std::vector<Pinned> pinned;
};

/// Returning repeats the fault, under the earlier handler.
void explain_fault(int, siginfo_t* fault, void*) {
  const auto holds = [&](const Access& pages) {
    return uintptr_t(fault->si_addr) - uintptr_t(pages.address) < pages.bytes;
  };
  sigaction(SIGSEGV, &earlier_handler, nullptr);
  if (holds(the<Fences>().device)) report_fault("the host touched device memory");
  if (std::ranges::any_of(the<Fences>().pinned, holds)) {
    report_fault("the host touched pinned memory without waiting for its copy");
  }
}

Fences::Fences() {
  struct sigaction handler {};
  handler.sa_sigaction = explain_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &earlier_handler);
}

}  // namespace

OpenMemory::OpenMemory() {
  const std::lock_guard lock(the<Fences>().mutex);
  if (the<Fences>().openers++ == 0) the<Fences>().apply();
}

OpenMemory::~OpenMemory() {
  const std::lock_guard lock(the<Fences>().mutex);
  if (--the<Fences>().openers == 0) the<Fences>().apply();
}

void fence_device_memory(void* base, size_t bytes) {
  const std::lock_guard lock(the<Fences>().mutex);
  the<Fences>().device = {base, bytes, true};
  the<Fences>().apply();
}

void fence_pinned_memory(Access access, size_t stream, uint64_t tick) {
  const Access pages = pinned_pages_of(access);
  const std::lock_guard lock(the<Fences>().mutex);
  if (pages.bytes == 0) return;
  std::erase_if(the<Fences>().pinned, [&](const Fences::Pinned& earlier) {
    return earlier.address == pages.address && earlier.bytes == pages.bytes &&
           earlier.writes == pages.writes && earlier.stream == stream;
  });
  the<Fences>().pinned.push_back({pages, stream, tick});
}

void lift_fences(const Clock& host) {
  const std::lock_guard lock(the<Fences>().mutex);
  const size_t lifted = std::erase_if(the<Fences>().pinned, [&](const Fences::Pinned& pages) {
    if (pages.tick > host.at(pages.stream)) return false;
    Fences::set(pages, Fences::kOpen);
    return true;
  });
  if (lifted > 0) the<Fences>().apply();
}

}  // namespace stand_in
