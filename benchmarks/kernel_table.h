#pragma once

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>

#include "ops/ops.h"
#include "ops/products.h"
#include "shardwright/base/error.h"
#include "shardwright/base/stream.h"

namespace shardwright {

/// The least that any implementation of an operation must do.
struct Cost {
  size_t bytes = 0;
  int64_t operations = 0;  ///< the multiplications and additions of its matrix products
  bool in_fp8 = false;
};

inline ops::Fp8Matrix as_fp8(const at::Tensor& x, at::ScalarType format) {
  return {x.contiguous().to(format), at::ones({}, x.options().dtype(at::kFloat))};
}

/// Prints times beside their floors, which follow from rates that it measures on the same device.
class KernelTable {
 public:
  explicit KernelTable(const at::TensorOptions& options) : device_(options.device()) {
    const at::Tensor source = at::ones({device_.is_cpu() ? 1 << 24 : 1 << 29}, options);
    const at::Tensor target = at::empty_like(source);
    bytes_per_second_ = rate(2 * source.nbytes(), [&] { target.copy_(source); });

    // Random values, since a GPU that multiplies constants draws less power and runs faster.
    const int64_t side = device_.is_cpu() ? 1024 : 8192;
    const at::Tensor square = at::randn({side, side}, options);
    const at::Tensor total = at::empty_like(square);
    operations_per_second_ = rate(2 * side * side * side, [&] {
      ops::write_product(total, ops::Write::kReplace, {square, square.t()});
    });
    if (!multiplies_in_fp8()) return;
    const ops::Fp8Matrix fp8 = as_fp8(square, at::kFloat8_e4m3fn);
    fp8_operations_per_second_ = rate(2 * side * side * side, [&] {
      ops::write_fp8_product(total, ops::Write::kReplace, {fp8, fp8, {}, /*fast_sums=*/true});
    });
  }

  bool has_fp8() const { return fp8_operations_per_second_ > 0; }

  KernelTable without_fp8() const {
    KernelTable table = *this;
    table.fp8_operations_per_second_ = 0;
    return table;
  }

  void print_heading() const {
    fmt::print("A large copy moves {:.0f} GB/s, and a large product does {:.3g} TFLOP/s",
               bytes_per_second_ / 1e9, operations_per_second_ / 1e12);
    if (has_fp8()) fmt::print(", or {:.0f} in FP8", fp8_operations_per_second_ / 1e12);
    fmt::print("\n\n{:<40}{:>9}{:>10}{:>12}{:>9}{:>14}\n", "", "ms", "floor ms", "bound by",
               "x floor", "reference ms");
  }

  void time(std::string_view name, const Cost& cost, const std::function<void()>& call) const {
    fmt::print("{}\n", row(name, cost, seconds_per_call(call)));
  }

  /// Times `call(true)`, which is ours, and `call(false)`, its reference.
  void compare(std::string_view name, size_t bytes, const std::function<void(bool)>& call) const {
    const std::string ours = row(name, {bytes}, seconds_per_call([&] { call(true); }));
    fmt::print("{}{:>14.3f}\n", ours, seconds_per_call([&] { call(false); }) * 1e3);
  }

 private:
  bool multiplies_in_fp8() const {
    try {
      ops::check_fp8_device(device_);
    } catch (const InputError& refusal) {
      fmt::print("{}\n", message_of(refusal));
      return false;
    }
    return !device_.is_cpu();
  }

  /// The median of several rounds, after one that warms up. The device is waited for once a round.
  double seconds_per_call(const std::function<void()>& call) const {
    const int calls = device_.is_cpu() ? 1 : 50;
    const Stream stream = Stream::current(device_);
    std::array<double, 6> rounds{};
    for (double& seconds : rounds) {
      const Event start = stream.record_time();
      for (int i = 0; i < calls; ++i) call();
      seconds = stream.record_time().seconds_since(start) / calls;
    }
    std::sort(rounds.begin() + 1, rounds.end());
    return rounds[3];
  }

  double rate(size_t amount, const std::function<void()>& call) const {
    return static_cast<double>(amount) / seconds_per_call(call);
  }

  std::string row(std::string_view name, const Cost& cost, double seconds) const {
    const double moving = static_cast<double>(cost.bytes) / bytes_per_second_;
    const double computing = static_cast<double>(cost.operations) /
                             (cost.in_fp8 ? fp8_operations_per_second_ : operations_per_second_);
    const double floor = std::max(moving, computing);
    return fmt::format("{:<40}{:>9.3f}{:>10.3f}{:>12}{:>9.2f}", name, seconds * 1e3, floor * 1e3,
                       moving > computing ? "memory" : "arithmetic", seconds / floor);
  }

  at::Device device_;
  double bytes_per_second_ = 0;
  double operations_per_second_ = 0;
  double fp8_operations_per_second_ = 0;
};

}  // namespace shardwright
