// Wraps each of ATen's CUDA kernels. The real one is rehearsed first, for its checks and for its
// results' shapes and memory. If it launched anything, the CPU's kernel then supplies the values.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include <mutex>
#include <set>

#include "stand_in/aten/aliases.h"
#include "stand_in/aten/substitutes.h"
#include "stand_in/device/settings.h"

namespace stand_in {
namespace {

using c10::DispatchKey;
using c10::Stack;

/// These get their values from cudaMemcpyAsync or cublasLtMatmul, so they need no help.
const std::set<std::string> kLeftAlone{"aten::_local_scalar_dense", "aten::resize_", "aten::set_",
                                       "aten::_scaled_mm"};

bool writes(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

void watch_allocator() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
    if (entry.action_ == entry.ALLOC)
      note_allocation(reinterpret_cast<void*>(entry.addr_), entry.size_);
  });
}

/// Follows the CUDA generator's state, so that seeding and restoring it work. Not a GPU's numbers.
uint64_t seed_of(const Stack& arguments) {
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator();
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined())
      generator = argument.toGenerator();
  }
  static std::atomic<uint64_t> captured{0};
  const bool capturing =
      c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  return capturing ? ++captured << 16
                   : generator.current_seed() * 0x9e3779b97f4a7c15 + generator.get_offset();
}

Stack run_on_cpu(const c10::OperatorHandle& op, Stack stack, std::optional<uint64_t> seed) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = seed ? generator.get_state() : at::Tensor();
  const auto restore = c10::make_scope_exit([&] {
    if (seed) generator.set_state(state);
  });
  if (seed) generator.set_current_seed(*seed);
  for (c10::IValue& argument : stack) {
    if (argument.isGenerator()) argument = c10::IValue();
    if (argument.isDevice()) argument = c10::Device(at::kCPU);
  }
  try {
    Stack results = stack;
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &results);
    return results;
  } catch (const c10::Error&) {
    if (op.schema().is_mutable()) throw;
  }
  // CUDA takes 16-bit floats in more places than the CPU does, as beside LayerNorm's float
  // statistics.
  const auto widen = [](const at::Tensor& x) {
    return x.is_floating_point() && x.itemsize() == 2 ? x.to(at::kFloat) : x;
  };
  for (c10::IValue& argument : stack) argument = map_tensors(argument, widen);
  if (const auto flag = op.schema().argumentIndexWithName("half_to_float")) stack[*flag] = false;
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
  return stack;
}

void copy_results(const Stack& to, const Stack& from) {
  for (size_t i = 0; i < to.size(); ++i) {
    std::vector<at::Tensor> values;
    for_tensors(from[i], [&](const at::Tensor& x) { values.push_back(x); });
    size_t next = 0;
    for_tensors(to[i], [&](const at::Tensor& place) {
      if (next == values.size()) return;
      const at::Tensor& value = values[next++];
      if (place.numel() > 0 && !place.is_same(value)) place.copy_(value.reshape(place.sizes()));
    });
  }
}

/// Hides the work on aliases from autograd, autocast and Python's modes, in a replayed graph too.
struct PlainCpu {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

class Wrapper final : public c10::OperatorKernel {
 public:
  Wrapper(const c10::OperatorHandle& op, Substitute substitute)
      : real_(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        name_(c10::toString(op.operator_name())),
        substitute_(substitute),
        is_copy_(name_ == "aten::copy_" || name_ == "aten::_foreach_copy_"),
        is_random_(op.hasTag(at::Tag::nondeterministic_seeded) && substitute == nullptr) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (Rehearsal::current() != nullptr) return real_.callBoxed(op, keys, stack);
    const Stack arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
    std::optional<c10::Device> device;
    bool crosses_devices = false;
    for (const c10::IValue& argument : arguments) {
      for_tensors(argument, [&](const at::Tensor& x) {
        if (x.is_cuda() && !device) device = x.device();
        crosses_devices |= x.device() != device;
      });
    }
    if (is_copy_ && crosses_devices) return real_.callBoxed(op, keys, stack);
    const c10::OptionalDeviceGuard guard(device);
    const auto seed = is_random_ ? std::optional(seed_of(arguments)) : std::nullopt;

    Stack results = arguments;
    int launches = 0;
    try {
      const Rehearsal rehearsal;
      real_.callBoxed(op, keys, &results);
      launches = rehearsal.dropped;
    } catch (const NeedsValues&) {
      return finish(*stack, arguments, compute_without_rehearsal(op, arguments, seed));
    }
    if (launches == 0) return finish(*stack, arguments, results);
    static std::once_flag watching;
    std::call_once(watching, watch_allocator);

    Aliases aliases;
    Work work = describe(op, arguments);
    work.launches = launches;
    work.flop = flop_of({op.schema(), arguments, results});
    for (const c10::IValue& result : results) {
      for_tensors(result, [&](const at::Tensor& x) {
        if (!is_among(x, arguments)) add_accesses(x, true, work.accesses);
      });
    }
    work.run = [this, op, inputs = alias(arguments, aliases), outputs = alias(results, aliases),
                seed, runs = std::make_shared<uint64_t>(0)] {
      const PlainCpu plain;
      if (substitute_ != nullptr) return substitute_({op.schema(), inputs, outputs});
      copy_results(outputs, run_on_cpu(op, inputs, seed ? std::optional(*seed + (*runs)++) : seed));
    };
    submit(c10::cuda::getCurrentCUDAStream(), std::move(work));
    finish(*stack, arguments, results);
  }

 private:
  static void finish(Stack& stack, const Stack& arguments, const Stack& results) {
    torch::jit::drop(stack, arguments.size());
    stack.insert(stack.end(), results.begin(), results.end());
  }

  static bool is_among(const at::Tensor& x, const Stack& values) {
    return std::ranges::any_of(
        values, [&](const auto& value) { return value.isTensor() && value.toTensor().is_same(x); });
  }

  static Stack alias(Stack values, Aliases& aliases) {
    for (c10::IValue& value : values)
      value = map_tensors(value, [&](const at::Tensor& x) { return aliases(x); });
    return values;
  }

  Work describe(const c10::OperatorHandle& op, const Stack& arguments) const {
    Work work{name_};
    for (size_t i = 0; i < arguments.size(); ++i) {
      for_tensors(arguments[i], [&](const at::Tensor& x) {
        add_accesses(x, writes(op.schema().arguments()[i]), work.accesses);
      });
    }
    return work;
  }

  /// For an operator whose host code reads the device. It waits for its stream, as the real one
  /// does.
  Stack compute_without_rehearsal(const c10::OperatorHandle& op, const Stack& arguments,
                                  std::optional<uint64_t> seed) const {
    TORCH_CHECK(settings().has_values, name_, " reads the device, which holds no values");
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    stream.synchronize();
    Aliases aliases;
    Stack results;
    Work work = describe(op, arguments);
    work.run = [&, inputs = alias(arguments, aliases)] {
      const PlainCpu plain;
      results = run_on_cpu(op, inputs, seed);
    };
    submit(stream, std::move(work));
    for (size_t i = 0; i < results.size(); ++i) {
      const c10::Argument& result = op.schema().returns()[i];
      results[i] = writes(result)
                       ? aliased_argument(op.schema(), result, arguments)
                       : map_tensors(results[i], [&](const at::Tensor& x) {
                           return x.to(stream.device(), x.scalar_type(), /*non_blocking=*/true);
                         });
    }
    return results;
  }

  static c10::IValue aliased_argument(const c10::FunctionSchema& schema,
                                      const c10::Argument& result, const Stack& arguments) {
    for (size_t i = 0;; ++i) {
      const c10::AliasInfo* info = schema.arguments().at(i).alias_info();
      if (info != nullptr && *info == *result.alias_info()) return arguments[i];
    }
  }

  c10::SafeKernelFunction real_;
  std::string name_;
  Substitute substitute_;
  bool is_copy_;
  bool is_random_;
};

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

const bool kInstalled = [] {
  Silence silence;  // torch warns when a kernel is overridden
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || kLeftAlone.contains(name.name)) continue;
    // copy_ has one kernel for all devices.
    if (!op->hasKernelForDispatchKey(DispatchKey::CUDA) && c10::toString(name) != "aten::copy_")
      continue;
    const auto found = substitutes().find(c10::toString(name));
    const Substitute substitute = found == substitutes().end() ? nullptr : found->second;
    if (substitute == nullptr && !op->hasComputedKernelForDispatchKey(DispatchKey::CPU)) continue;
    auto kernel =
        c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op, substitute));
    new auto(dispatcher.registerImpl(name, DispatchKey::CUDA, std::move(kernel), {}, nullptr,
                                     "GPU stand-in"));
  }
  return true;
}();

}  // namespace
}  // namespace stand_in
