#pragma once

#include "bindings.h"

namespace shardwright::python {

/// Every tensor in `value`: in containers, and in the attributes of objects other than modules.
std::vector<at::Tensor> find_tensors(pybind11::handle value);

}  // namespace shardwright::python
