#include "shardwright/optim/adamw_update.h"

#include <c10/core/GradMode.h>

#include "base/check.h"
#include "optim/adamw_update_kernels.h"

namespace shardwright {
namespace {

bool is_flat(const at::Tensor& tensor, at::Device device) {
  return tensor.defined() && tensor.device() == device && tensor.is_floating_point() &&
         tensor.is_contiguous();
}

bool is_scalar(const at::Tensor& tensor, at::ScalarType dtype, at::Device device) {
  return tensor.defined() && tensor.device() == device && tensor.scalar_type() == dtype &&
         tensor.numel() == 1;
}

void check_slice(const AdamWSlice& slice, size_t index, at::Device device) {
  const at::Tensor& weight = slice.weight;
  for (const at::Tensor* tensor : {&weight, &slice.gradient, &slice.exp_avg, &slice.exp_avg_sq}) {
    if (!is_flat(*tensor, device) || tensor->numel() != weight.numel() ||
        tensor->dtype() != weight.dtype()) {
      fail(
          "adamw_update: the weight, gradient and moments of slice {} must be contiguous, on {}, "
          "and of one size and one floating dtype",
          index, device.str());
    }
  }
  const at::Tensor& cast = slice.cast;
  if (cast.defined() &&
      (!is_flat(cast, device) || cast.numel() != weight.numel() || cast.dtype() != at::kBFloat16)) {
    fail("adamw_update: the cast of slice {} must be contiguous bf16 on {}, of the weight's size",
         index, device.str());
  }
  if (!is_scalar(slice.step, at::kLong, device)) {
    fail("adamw_update: the step of slice {} must be an int64 scalar on {}", index, device.str());
  }
}

}  // namespace

void adamw_update(std::span<const AdamWSlice> slices, const at::Tensor& norm, double max_norm) {
  if (slices.empty()) return;
  const at::Device device = slices.front().weight.device();
  for (size_t index = 0; index < slices.size(); ++index) check_slice(slices[index], index, device);
  if (norm.defined() && !is_scalar(norm, at::kFloat, device)) {
    fail("adamw_update: the norm must be an fp32 scalar on {}", device.str());
  }
  const c10::AutoGradMode no_gradients(false);
  adamw::kernels_for(device).update(slices, norm, max_norm);
}

at::Tensor sum_of_squares(at::TensorList tensors, at::Device device) {
  // "cuda" stands for whichever card the tensors are on.
  if (!tensors.empty() && !device.has_index() && tensors.front().device().type() == device.type()) {
    device = tensors.front().device();
  }
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (!is_flat(tensors[index], device)) {
      fail("sum_of_squares: tensor {} must be contiguous, floating and on {}", index, device.str());
    }
  }
  const c10::AutoGradMode no_gradients(false);
  return adamw::kernels_for(device).sum_of_squares(tensors, device);
}

}  // namespace shardwright
