#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include "bindings.h"
#include "shardwright/shard/engine.h"

namespace shardwright::python {
namespace {

namespace py = pybind11;

using Dims = std::optional<DeviceMesh::Dims>;

DeviceMesh* make_mesh(int rank, int size, at::Device device, c10::intrusive_ptr<c10d::Store> store,
                      const std::vector<std::pair<std::string, int>>& dims,
                      std::chrono::milliseconds timeout, const std::string& sharp,
                      const std::string& sharp_group) {
  std::vector<MeshDim> named;
  named.reserve(dims.size());
  for (const auto& [name, extent] : dims) named.push_back({name, extent});
  const py::gil_scoped_release without_gil;
  return new DeviceMesh({rank, size, device, std::move(store), timeout}, named,
                        SharpOptions::named(sharp, sharp_group));
}

Group host_group(const DeviceMesh& mesh, const Dims& dims) {
  return dims ? mesh.host_group(*dims) : mesh.host_group();
}

template <typename Gather>
std::vector<py::bytes> gathered_bytes(Gather gather) {
  const std::vector<std::string> objects = [&] {
    const py::gil_scoped_release without_gil;
    return gather();
  }();
  return {objects.begin(), objects.end()};
}

ShardGroups* make_groups(at::Device device, c10d::Backend* shards, c10d::Backend* replicas,
                         const DeviceMesh& control) {
  const py::gil_scoped_release without_gil;
  // Our own Gloo groups are quicker on busy cores, and an aborted wait leaves the caller's whole.
  if (device.is_cpu() && shards->getBackendName() == "gloo") {
    return new ShardGroups(ShardGroups::of(control));
  }
  const Group host = control.host_group();
  const auto watched = [&](c10d::Backend* backend) {
    if (backend == nullptr || backend->getSize() == 1) return Group();
    return host.beside(c10::intrusive_ptr<c10d::Backend>::unsafe_reclaim_from_nonowning(backend));
  };
  return new ShardGroups{device, watched(shards), watched(replicas), host};
}

ShardGroups* own_groups(const DeviceMesh& mesh) {
  const py::gil_scoped_release without_gil;
  return new ShardGroups(ShardGroups::of(mesh));
}

std::pair<std::string, std::string> sharp_report(const DeviceMesh& mesh) {
  const auto& [kind, summary] = mesh.sharp_report();
  if (kind == SharpKind::none) return {"none", summary};
  return {kind == SharpKind::nvlink ? "nvlink" : "infiniband", summary};
}

}  // namespace

void bind_mesh(py::module_& module) {
  py::class_<DeviceMesh, GroupHolder<DeviceMesh>>(module, "DeviceMesh")
      .def(py::init(&make_mesh), py::arg("rank"), py::arg("size"), py::arg("device"),
           py::arg("store"), py::arg("dims"), py::arg("timeout") = kDefaultTimeout,
           py::arg("sharp") = "off", py::arg("sharp_group") = "shards")
      .def("sharp_report", &sharp_report)
      .def("shard_groups", &own_groups)
      .def("shape",
           [](const DeviceMesh& mesh) {
             std::vector<int> sizes;
             for (const MeshDim& dim : mesh.dims()) sizes.push_back(dim.size);
             return sizes;
           })
      .def("has_dim", &DeviceMesh::has_dim)
      .def("size", py::overload_cast<const std::string&>(&DeviceMesh::size, py::const_))
      .def("coordinate", &DeviceMesh::coordinate)
      .def(
          "gather_bytes",
          [](const DeviceMesh& mesh, const std::string& data, int root, const Dims& dims) {
            return gathered_bytes([&] { return host_group(mesh, dims).gather_object(data, root); });
          })
      .def("broadcast_bytes",
           [](const DeviceMesh& mesh, const std::string& data, int root, const Dims& dims) {
             return gathered_bytes([&] {
                      return std::vector{host_group(mesh, dims).broadcast_object(data, root)};
                    })
                 .front();
           })
      .def("all_gather_bytes",
           [](const DeviceMesh& mesh, const std::string& data, const Dims& dims) {
             return gathered_bytes([&] { return host_group(mesh, dims).all_gather_object(data); });
           });

  py::class_<ShardGroups, GroupHolder<ShardGroups>>(module, "ShardGroups")
      .def(py::init(&make_groups), py::arg("device"), py::arg("shards").none(false),
           py::arg("replicas"), py::arg("control"));
}

}  // namespace shardwright::python
