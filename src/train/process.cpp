#include "train/process.h"

#include <ATen/DeviceAccelerator.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>

namespace shardwright {
namespace {

std::atomic<bool> signalled{false};

// getrusage would report the launcher's peak too: that figure survives exec.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

}  // namespace

void cache_host_allocations() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, -1);
}

void die_with_launcher(int launcher_pid) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != launcher_pid) std::raise(SIGKILL);  // it died while the libraries loaded
}

void catch_stop_signals() {
  std::signal(SIGXFSZ, SIG_IGN);  // so that a write past a quota fails with its path and cause
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { signalled = true; };
  action.sa_flags = SA_RESTART;
  sigset_t caught;
  ::sigemptyset(&caught);
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
    ::sigaction(signal, &action, nullptr);
    ::sigaddset(&caught, signal);
  }
  ::pthread_sigmask(SIG_UNBLOCK, &caught, nullptr);
}

bool stop_was_signalled() {
  return signalled;
}

int64_t peak_memory_bytes(c10::Device device) {
  if (device.is_cpu()) return peak_resident_bytes();
  return at::accelerator::getDeviceStats(device.index()).allocated_bytes.front().peak;
}

}  // namespace shardwright
