#include "find_tensors.h"

#include <torch/csrc/autograd/python_variable.h>

#include <unordered_set>

namespace shardwright::python {
namespace {

namespace py = pybind11;

/// An output may refer to anything, such as a tokenizer. Its tensors are never that far down.
constexpr int kMostNestedObjects = 4;

bool is_leaf(PyObject* value) {
  return PyObject_IS_GC(value) == 0 || PyType_Check(value) || PyModule_Check(value) ||
         PyFunction_Check(value) || PyMethod_Check(value) || PyCFunction_Check(value);
}

bool is_container(PyObject* value) {
  return PyTuple_Check(value) || PyList_Check(value) || PyDict_Check(value) ||
         PyAnySet_Check(value);
}

/// Follows the references that the garbage collector sees, so it knows every kind of container and
/// attribute, and runs no Python code.
class Search {
 public:
  std::vector<at::Tensor> run(PyObject* root) {
    add(root, this);
    while (!open_.empty()) {
      const auto [value, depth] = open_.back();
      open_.pop_back();
      depth_ = depth;
      Py_TYPE(value)->tp_traverse(value, &Search::add, this);
    }
    return std::move(found_);
  }

 private:
  static int add(PyObject* value, void* search) {
    Search& self = *static_cast<Search*>(search);
    if (is_leaf(value) || !self.seen_.insert(value).second) return 0;
    if (PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
      self.found_.push_back(THPVariable_Unpack(value));
    } else if (is_container(value)) {
      self.open_.emplace_back(value, self.depth_);
    } else if (self.depth_ < kMostNestedObjects && !PyObject_TypeCheck(value, self.module_type_)) {
      self.open_.emplace_back(value, self.depth_ + 1);
    }
    return 0;
  }

  static PyTypeObject* module_type() {
    // Constant-initialised, so no thread waits on a guard while another wants the GIL.
    static PyObject* type = nullptr;
    if (type == nullptr) type = py::object(py::module_::import("torch.nn").attr("Module")).ptr();
    return reinterpret_cast<PyTypeObject*>(type);
  }

  PyTypeObject* module_type_ = module_type();
  std::vector<std::pair<PyObject*, int>> open_;
  std::unordered_set<PyObject*> seen_;
  std::vector<at::Tensor> found_;
  int depth_ = 0;
};

}  // namespace

std::vector<at::Tensor> find_tensors(py::handle value) {
  return Search().run(value.ptr());
}

}  // namespace shardwright::python
