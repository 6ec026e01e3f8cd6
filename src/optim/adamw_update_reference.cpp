#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "optim/adamw_update_kernels.h"

namespace shardwright::adamw {
namespace {

/// 1 - beta^step, without the cancellation that fp32 would suffer.
at::Tensor bias_correction(double beta, const at::Tensor& step) {
  return -at::expm1(step * std::log(beta));
}

/// The fp32 weight and moments, in this order, become values that bf16 holds.
void round_on_host(const StochasticRounding& rounding, int64_t step,
                   std::array<at::Tensor, 3>& values) {
  const at::Tensor rows = at::stack(values, 1).cpu();
  auto row = rows.accessor<float, 2>();
  for (int64_t i = 0; i < row.size(0); ++i) {
    round_element(noise_at(rounding.key, step, rounding.first_index + i), row[i][0], row[i][1],
                  row[i][2]);
  }
  for (int i = 0; i < 3; ++i) values[i].copy_(rows.select(1, i));
}

void update_slice(const AdamWSlice& slice, const at::Tensor& clip, const at::Tensor& finite) {
  const AdamWSettings& settings = slice.settings;
  const at::ScalarType wide = at::toOpMathType(slice.weight.scalar_type());
  const auto read = [&](const at::Tensor& tensor) { return tensor.view(-1).to(wide); };
  const auto write = [&](const at::Tensor& tensor, const at::Tensor& value) {
    tensor.view(-1).copy_(at::where(finite, value, read(tensor)));
  };

  const at::Tensor step = read(slice.step) + 1;
  const at::Tensor gradient = read(slice.gradient) * clip;
  const at::Tensor mean = at::lerp(read(slice.exp_avg), gradient, 1 - settings.beta1);
  const at::Tensor square =
      (read(slice.exp_avg_sq) * settings.beta2).addcmul_(gradient, gradient, 1 - settings.beta2);
  const at::Tensor denominator =
      (square / bias_correction(settings.beta2, step)).sqrt_().add_(settings.eps);
  const at::Tensor decayed = read(slice.weight) * (1 - settings.lr * settings.weight_decay);
  decayed.addcdiv_(mean / bias_correction(settings.beta1, step), denominator, -settings.lr);
  std::array values{decayed, mean, square};
  if (slice.rounding && rounds_stochastically(slice))
    round_on_host(*slice.rounding, slice.step.item<int64_t>() + 1, values);
  write(slice.weight, values[0]);
  write(slice.exp_avg, values[1]);
  write(slice.exp_avg_sq, values[2]);
  if (slice.cast.defined()) slice.cast.view(-1).copy_(slice.weight.view(-1));
  slice.step.add_(finite);
}

class ReferenceKernels final : public Kernels {
 public:
  void update(std::span<const AdamWSlice> slices, const at::Tensor& norm,
              double max_norm) const override {
    const at::Tensor one = at::ones({}, slices.front().step.options().dtype(at::kFloat));
    const at::Tensor scalar = norm.defined() ? norm.view(at::IntArrayRef()) : one;
    const bool clips = norm.defined() && max_norm > 0;
    const at::Tensor clip = clips ? (max_norm / (scalar + 1e-6)).clamp_max_(1) : one;
    const at::Tensor finite = at::isfinite(scalar);
    for (const AdamWSlice& slice : slices) update_slice(slice, clip, finite);
  }

  at::Tensor sum_of_squares(at::TensorList tensors, at::Device device) const override {
    at::Tensor total = at::zeros({}, at::device(device).dtype(at::kDouble));
    for (const at::Tensor& tensor : tensors) total.add_(tensor.to(at::kDouble).square().sum());
    return total;
  }
};

}  // namespace

const Kernels& reference_kernels() {
  static const ReferenceKernels kernels;
  return kernels;
}

}  // namespace shardwright::adamw
