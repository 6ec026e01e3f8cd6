#include "module_unit.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/python_variable.h>

namespace shardwright::python {
namespace {

namespace py = pybind11;

const at::Tensor& tensor_of(py::handle object) {
  return THPVariable_Unpack(object.ptr());
}

at::Tensor local_of(py::handle distributed) {
  static PyObject* const name = PyUnicode_InternFromString("_local_tensor");
  const py::object local = py::getattr(distributed, name);
  return tensor_of(local);
}

at::Tensor local_gradient_of(py::handle distributed) {
  const at::Tensor& gradient = tensor_of(distributed).grad();
  return gradient.defined() ? local_of(py::cast(gradient)) : at::Tensor();
}

uint32_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

bool is_same_memory(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && b.defined() && a.storage().is_alias_of(b.storage()) &&
         a.storage_offset() == b.storage_offset() && a.dtype() == b.dtype();
}

/// The same tensor as a torch.nn.Parameter, with the attributes that the user gave `sharded`.
py::object as_parameter(const at::Tensor& full, py::handle sharded) {
  py::object parameter = py::cast(full);
  parameter.attr("__class__") = py::module_::import("torch.nn").attr("Parameter");
  parameter.attr("__dict__") = sharded.attr("__dict__");
  return parameter;
}

}  // namespace

ModuleUnit::ModuleUnit(Engine& engine, std::string name,
                       const std::vector<NamedParameter>& parameters, const ShardOptions& options)
    : engine_(engine) {
  std::vector<ParameterSpec> specs;
  for (const auto& [parameter_name, sharded, sites] : parameters) {
    const auto whole = sharded.cast<at::Tensor>();
    specs.push_back({parameter_name, whole.sizes().vec(), whole.scalar_type(),
                     whole.requires_grad(), local_of(sharded)});
  }
  unit_ = &engine.add_unit(std::move(name), specs, options);
  for (const auto& [parameter_name, sharded, sites] : parameters) {
    ShardedParameter& native = unit_->parameters()[entries_.size()];
    entries_.push_back({sharded, as_parameter(native.full(), sharded), sites, &native,
                        version_of(tensor_of(sharded))});
  }
  unit_->set_observer([this](bool in_use) {
    const py::gil_scoped_acquire gil;
    show_full(in_use);
  });
}

ModuleUnit::~ModuleUnit() {
  unit_->set_observer(nullptr);
  show_full(false);
}

// A site that the user has given another parameter keeps it.
void ModuleUnit::show_full(bool on) {
  if (std::exchange(shows_full_, on) == on) return;
  for (const Entry& entry : entries_) {
    PyObject* before = (on ? entry.sharded : entry.full).ptr();
    PyObject* after = (on ? entry.full : entry.sharded).ptr();
    for (const auto& [parameters, key] : entry.sites) {
      if (PyDict_GetItem(parameters.ptr(), key.ptr()) != before) continue;
      PyDict_SetItem(parameters.ptr(), key.ptr(), after);
    }
  }
}

bool ModuleUnit::follow_parameters() {
  return std::all_of(entries_.begin(), entries_.end(), [&](Entry& entry) { return follow(entry); });
}

bool ModuleUnit::follow(Entry& entry) {
  PyObject* expected = (shows_full_ ? entry.full : entry.sharded).ptr();
  for (const auto& [parameters, key] : entry.sites) {
    if (PyDict_GetItem(parameters.ptr(), key.ptr()) != expected) return false;
  }
  const at::Tensor& sharded = tensor_of(entry.sharded);
  if (!is_same_memory(local_of(entry.sharded), entry.native->shard())) return false;
  if (entry.native->requires_grad() != sharded.requires_grad()) {
    entry.native->set_requires_grad(sharded.requires_grad());
  }
  const uint32_t version = version_of(sharded);
  if (std::exchange(entry.version, version) != version && unit_->is_gathered()) {
    const py::gil_scoped_release without_gil;
    engine_.reshard(*unit_);
  }
  return true;
}

void ModuleUnit::follow_gradients() {
  const bool untouched = std::all_of(entries_.begin(), entries_.end(), [](const Entry& entry) {
    return !entry.published ||
           is_same_memory(local_gradient_of(entry.sharded), entry.native->gradient());
  });
  if (untouched) return;
  for (Entry& entry : entries_) entry.published = false;
  const py::gil_scoped_release without_gil;
  unit_->release_gradients();
}

void ModuleUnit::publish_gradients(const py::object& wrap) {
  const BackwardSettings& settings = unit_->backward_settings();
  const bool awaits_replicas = !settings.sync_replicas && engine_.groups().replicas.size() > 1;
  if (!settings.reduce_gradients || awaits_replicas) return;
  for (Entry& entry : entries_) {
    const at::Tensor gradient = entry.native->gradient();
    if (!gradient.defined()) continue;
    const at::Tensor& sharded = tensor_of(entry.sharded);
    if (!std::exchange(entry.published, true)) {
      if (const at::Tensor earlier = local_gradient_of(entry.sharded); earlier.defined()) {
        const at::NoGradGuard no_grad;
        earlier.add_(gradient);
      } else {
        const py::object wrapped = wrap(gradient, entry.sharded.attr("_spec"));
        sharded.mutable_grad() = tensor_of(wrapped);
      }
    }
    if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(sharded)) {
      const at::NoGradGuard no_grad;
      (*hook)(sharded);
    }
  }
}

}  // namespace shardwright::python
