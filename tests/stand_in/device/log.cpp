#include "stand_in/device/log.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "stand_in/device/settings.h"

namespace stand_in {
namespace {

std::atomic<int> faults = 0;

void append(const char* file, const std::string& line) {
  std::ofstream(settings().folder + "/" + file, std::ios::app) << line + "\n";
}

void append_counts(const std::string& name, int launches, size_t bytes, size_t host_bytes,
                   double flop) {
  std::ostringstream line;
  line << name << '\t' << launches << '\t' << bytes << '\t' << host_bytes << '\t' << uint64_t(flop);
  append("counts", line.str());
}

}  // namespace

/// For the stand-in's own tests, which keep going.
extern "C" int stand_in_faults() {
  return faults;
}

void report_fault(const std::string& message) {
  ++faults;
  std::fprintf(stderr, "GPU stand-in: %s\n", message.c_str());
  append("faults", message);
  if (!settings().keeps_going) std::abort();
}

void count_work(const Work& work, bool launched) {
  if (!settings().counts) return;
  size_t bytes = work.estimate_bytes ? work.estimate_bytes() : 0;
  size_t host_bytes = 0;
  for (const Access& access : work.accesses) {
    (is_device_memory(access.address) ? bytes : host_bytes) += access.bytes;
  }
  append_counts(work.name, launched ? work.launches : 0, bytes, host_bytes, work.flop);
}

void count_event(const char* name, int launches) {
  if (settings().counts) append_counts(name, launches, 0, 0, 0);
}

}  // namespace stand_in
