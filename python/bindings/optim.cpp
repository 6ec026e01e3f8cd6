#include <pybind11/stl.h>

#include "bindings.h"
#include "shardwright/optim/adamw_update.h"

namespace shardwright::python {
namespace {

namespace py = pybind11;

/// Weight, gradient, both moments and the step.
using Tensors = std::array<at::Tensor, 5>;

void update(const std::vector<Tensors>& parameters, double lr, double beta1, double beta2,
            double eps, double weight_decay) {
  std::unordered_map<at::Device, std::vector<AdamWSlice>> by_device;
  for (const auto& [weight, gradient, exp_avg, exp_avg_sq, step] : parameters) {
    by_device[weight.device()].push_back({weight,
                                          gradient.contiguous(),
                                          exp_avg,
                                          exp_avg_sq,
                                          step,
                                          {lr, beta1, beta2, eps, weight_decay}});
  }
  for (const auto& [device, slices] : by_device) adamw_update(slices, {}, 0);
}

}  // namespace

void bind_optim(py::module_& module) {
  module.def("adamw_update", &update, WithoutGil());
  module.def(
      "sum_of_squares",
      [](const std::vector<at::Tensor>& tensors, at::Device device) {
        return sum_of_squares(tensors, device);
      },
      WithoutGil());
}

}  // namespace shardwright::python
