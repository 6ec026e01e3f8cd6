#pragma once

#include <torch/csrc/utils/pybind.h>

namespace shardwright::python {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

void bind_mesh(pybind11::module_& module);
void bind_checkpoint(pybind11::module_& module);

}  // namespace shardwright::python
