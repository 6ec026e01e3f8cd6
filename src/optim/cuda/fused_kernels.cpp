#include "optim/cuda/fused_kernels.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include <map>
#include <optional>

#include "optim/cuda/launchers.h"

namespace shardwright::adamw {
namespace {

std::optional<cuda::Dtype> kernel_dtype(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return cuda::Dtype::kFloat;
  if (tensor.scalar_type() == at::kBFloat16) return cuda::Dtype::kBFloat16;
  return std::nullopt;
}

cuda::UpdateSlice pointers_of(const AdamWSlice& slice) {
  const StochasticRounding rounding = slice.rounding.value_or(StochasticRounding());
  return {.count = slice.weight.numel(),
          .weight = slice.weight.mutable_data_ptr(),
          .gradient = slice.gradient.const_data_ptr(),
          .exp_avg = slice.exp_avg.mutable_data_ptr(),
          .exp_avg_sq = slice.exp_avg_sq.mutable_data_ptr(),
          .cast = slice.cast.defined() ? slice.cast.mutable_data_ptr() : nullptr,
          .step = slice.step.mutable_data_ptr<int64_t>(),
          .settings = settings_of(slice),
          .rounding_key = rounding.key,
          .first_index = rounds_stochastically(slice) ? rounding.first_index : -1};
}

}  // namespace

void FusedKernels::update(std::span<const AdamWSlice> slices, const at::Tensor& norm,
                          double max_norm) const {
  const c10::DeviceGuard guard(slices.front().weight.device());
  std::map<cuda::Dtype, std::vector<cuda::UpdateSlice>> fused;
  std::vector<AdamWSlice> others;
  for (const AdamWSlice& slice : slices) {
    if (const auto dtype = kernel_dtype(slice.weight)) {
      fused[*dtype].push_back(pointers_of(slice));
    } else {
      others.push_back(slice);
    }
  }
  const float* norm_address = norm.defined() ? norm.const_data_ptr<float>() : nullptr;
  for (const auto& [dtype, group] : fused) {
    cuda::adamw_update(group, norm_address, static_cast<float>(max_norm),
                       {dtype, current_stream_()});
  }
  if (!others.empty()) reference_kernels().update(others, norm, max_norm);
}

at::Tensor FusedKernels::sum_of_squares(at::TensorList tensors, at::Device device) const {
  const c10::DeviceGuard guard(device);
  std::map<cuda::Dtype, std::vector<cuda::Elements>> fused;
  std::vector<at::Tensor> others;
  for (const at::Tensor& tensor : tensors) {
    if (const auto dtype = kernel_dtype(tensor)) {
      fused[*dtype].push_back({tensor.numel(), tensor.const_data_ptr()});
    } else {
      others.push_back(tensor);
    }
  }
  at::Tensor total = reference_kernels().sum_of_squares(others, device);
  for (const auto& [dtype, group] : fused) {
    const at::Tensor partials = at::empty({cuda::count_square_partials(group)}, total.options());
    cuda::sum_squares(group, partials.mutable_data_ptr<double>(), {dtype, current_stream_()});
    total.add_(partials.sum());
  }
  return total;
}

}  // namespace shardwright::adamw
