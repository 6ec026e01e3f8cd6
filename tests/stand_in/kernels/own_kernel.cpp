#include "stand_in/kernels/own_kernel.h"

#include <cxxabi.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <regex>
#include <stdexcept>

#include "stand_in/device/fence.h"
#include "stand_in/kernels/tracing.h"

namespace stand_in {
namespace {

using namespace shardwright::emulation;

constexpr unsigned kSampledBlocks = 3;

/// An emulated grid keeps its threads in globals.
std::mutex grid_mutex;

/// A kernel's name and template arguments, which both compilers spell alike.
std::string signature_in(const char* mangled) {
  const std::unique_ptr<char, decltype(&std::free)> readable(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), &std::free);
  static const std::regex scopes(R"(\(anonymous namespace\)::|\w+::|\(\w+\))");
  static const std::regex kernel(R"(\w+_kernel(<[^()]*>)?)");
  const std::string text = std::regex_replace(readable.get(), scopes, "");
  std::smatch found;
  std::regex_search(text, found, kernel);
  return found.str();
}

struct Known {
  std::string name;
  BindArguments bind;
};

const Known& find_kernel(const char* mangled) {
  static std::map<const char*, Known> known;
  const std::lock_guard lock(grid_mutex);
  if (const auto found = known.find(mangled); found != known.end()) return found->second;
  const std::string signature = signature_in(mangled);
  for (const CompiledKernel& kernel : compiled_kernels()) {
    if (signature_in(kernel.mangled_name) != signature) continue;
    return known[mangled] = {signature.substr(0, signature.find('<')), kernel.bind};
  }
  throw std::runtime_error("the GPU stand-in has no " + signature +
                           ": add its file to tests/ops/emulation/kernels.cpp");
}

/// Runs a few blocks, and scales what they move. It then wipes what they wrote: without values,
/// another kernel might take that for an index.
size_t sample_bytes(const Grid& grid, const std::function<void()>& kernel) {
  const std::lock_guard lock(grid_mutex);
  const OpenMemory open;
  const size_t blocks = size_t{grid.blocks.x} * grid.blocks.y;
  for (unsigned sample = 0; sample < kSampledBlocks; ++sample) {
    run_grid(grid, kernel, (3 * sample + 1) * blocks / (3 * kSampledBlocks));
  }
  const Trace trace = take_trace();
  for (const Access& access : trace.accesses) {
    if (access.writes) std::memset(const_cast<void*>(access.address), 0, access.bytes);
  }
  take_trace();  // of the wiping
  return trace.bytes * blocks / kSampledBlocks;
}

}  // namespace

void stand_in_own_kernel(const OwnLaunch& launch, Work& work) {
  const Known& known = find_kernel(launch.mangled_name);
  const Grid grid = launch.grid;
  const std::function<void()> kernel = known.bind(launch.arguments);
  const auto moved = std::make_shared<std::optional<size_t>>();
  work.name = known.name;
  work.estimate_bytes = [=] {
    return *moved ? **moved : moved->emplace(sample_bytes(grid, kernel));
  };
  work.run = [=, &known] {
    const std::lock_guard lock(grid_mutex);
    if (const char* fault = run_grid(grid, kernel)) report_fault(known.name + ": " + fault);
    Trace trace = take_trace();
    *moved = trace.bytes;
    add_late_accesses(std::move(trace.accesses));
  };
}

}  // namespace stand_in
