#include <ATen/ATen.h>

#include "base/check.h"
#include "base/gpu.h"
#include "ops/cublaslt.h"
#include "ops/ops.h"
#include "ops/products.h"
#include "ops/tuner.h"

namespace shardwright::ops {
namespace {

constexpr int kTimedAlgorithms = 8;
constexpr uintptr_t kLeastAlignment = 16;

using Writer = std::function<void(const at::Tensor& total)>;

bool starts_aligned(const at::Tensor& x) {
  return reinterpret_cast<uintptr_t>(x.const_data_ptr()) % kLeastAlignment == 0;
}

Tuner::Kind kind_of(const at::Tensor& total, Write write, const Product& product, bool fast_sums) {
  Tuner::Kind kind{total.device().index(), static_cast<int64_t>(write), product.bias.defined(),
                   fast_sums};
  for (const at::Tensor& x : {total, product.left, product.right}) {
    kind.insert(kind.end(), {static_cast<int64_t>(x.scalar_type()), x.stride(1) == 1,
                             Tuner::size_class(x.size(0)), Tuner::size_class(x.size(1))});
  }
  return kind;
}

/// Writes by the fastest of `usual` and the algorithms that the heuristic lists.
void write_by_fastest(const at::Tensor& total, Write write, const Product& product,
                      const LtProduct::Scales& scales, const Writer& usual) {
  static Tuner tuner;
  static std::mutex mutex;
  static std::map<Tuner::Kind, std::vector<LtProduct::Algorithm>> algorithms_by_kind;
  const LtProduct lt(total, product, scales);
  const Tuner::Kind kind = kind_of(total, write, product, scales.fast_sums);
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = algorithms_by_kind.try_emplace(kind);
  std::vector<LtProduct::Algorithm>& algorithms = entry->second;
  if (is_new) algorithms = lt.algorithms(kTimedAlgorithms);

  const size_t winner = tuner.fastest(kind, total.device(), [&] {
    const auto on_scratch = [&](const Writer& writer) {
      return [writer, &total, write] {
        const at::Tensor scratch =
            write == Write::kAdd ? at::zeros_like(total) : at::empty_like(total);
        writer(scratch);
        return std::vector{scratch};
      };
    };
    Tuner::Contest contest{
        fmt::format("the product of {} by {} in {}", product.left.sizes(), product.right.sizes(),
                    c10::toString(product.left.scalar_type())),
        {{"the default", on_scratch(usual)}}};
    for (const LtProduct::Algorithm& algorithm : algorithms) {
      contest.candidates.push_back(
          {fmt::format("algorithm {}", contest.candidates.size()),
           on_scratch([&](const at::Tensor& scratch) { lt.run(scratch, write, algorithm); })});
    }
    return contest;
  });
  if (winner == 0 || !lt.can_use(algorithms[winner - 1])) return usual(total);
  lt.run(total, write, algorithms[winner - 1]);
}

void write_aligned_fp8(const at::Tensor& total, Write write, const Fp8Product& fp8) {
  const Product product{
      fp8.left.values, fp8.right.values.t(),
      !fp8.bias.defined() || starts_aligned(fp8.bias) ? fp8.bias : fp8.bias.clone()};
  const LtProduct::Scales scales{fp8.left.scale, fp8.right.scale, fp8.fast_sums};
  const auto usual = [&](const at::Tensor& into) {
    const LtProduct lt(into, product, scales);
    const std::vector<LtProduct::Algorithm> first = lt.algorithms(1);
    if (first.empty()) {
      fail<InputError>("cuBLASLt has no FP8 product of {} by {} for this GPU. Use --dtype bf16.",
                       product.left.sizes(), product.right.sizes());
    }
    lt.run(into, write, first.front());
  };
  fp8.tuned ? write_by_fastest(total, write, product, scales, usual) : usual(total);
}

}  // namespace

void check_fp8_device(at::Device device) {
  if (device.is_cpu()) return;
  if (const Gpu gpu = describe_gpu(device.index()); gpu.capability < Gpu::kFirstWithFp8) {
    fail<InputError>(
        "FP8 needs a GPU of compute capability 8.9 or more (Ada, Hopper or newer), but this is {}. "
        "Use --dtype bf16.",
        gpu.str());
  }
  LtProduct::check_library();
}

void write_tuned_product(const at::Tensor& total, Write write, const Product& product) {
  const auto usual = [&](const at::Tensor& into) { write_aten_product(into, write, product); };
  const bool is_tunable = total.is_cuda() && product.left.scalar_type() == at::kBFloat16 &&
                          LtProduct::accepts(total, product);
  is_tunable ? write_by_fastest(total, write, product, {}, usual) : usual(total);
}

void write_fp8_product(const at::Tensor& total, Write write, const Fp8Product& product) {
  if (!total.is_cuda()) return write_reference_fp8_product(total, write, product);
  if (starts_aligned(total)) return write_aligned_fp8(total, write, product);
  const at::Tensor copy = total.clone();
  write_aligned_fp8(copy, write, product);
  total.copy_(copy);
}

}  // namespace shardwright::ops
