#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include "bindings.h"
#include "shardwright/comm/device_mesh.h"

namespace shardwright::python {

namespace py = pybind11;

void bind_mesh(py::module_& module) {
  py::class_<DeviceMesh>(module, "DeviceMesh")
      .def(py::init([](int rank, int size, at::Device device, c10::intrusive_ptr<c10d::Store> store,
                       const std::vector<std::pair<std::string, int>>& dims,
                       std::chrono::milliseconds timeout) {
             std::vector<MeshDim> named;
             for (const auto& [name, extent] : dims) named.push_back({name, extent});
             const py::gil_scoped_release without_gil;
             return DeviceMesh({rank, size, device, std::move(store), timeout}, named);
           }),
           py::arg("rank"), py::arg("size"), py::arg("device"), py::arg("store"), py::arg("dims"),
           py::arg("timeout") = kDefaultTimeout)
      .def("has_dim", &DeviceMesh::has_dim);
}

}  // namespace shardwright::python
