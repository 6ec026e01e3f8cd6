#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "stand_in/device/device.h"
#include "stand_in/device/settings.h"

namespace stand_in {

/// Calls `visit` on each defined tensor in a value.
template <typename Visit>
void for_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) for_tensors(element, visit);
}

/// A copy of a value, with `change` applied to each defined tensor in it.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

/// Makes CPU tensors at the addresses of CUDA tensors. They own nothing, just as a kernel's
/// pointers.
class Aliases {
 public:
  at::Tensor operator()(const at::Tensor& x) {
    // Scalars on the CPU go into a kernel by value.
    if (!x.is_cuda())
      return x.dim() > 0 || x.unsafeGetTensorImpl()->is_wrapped_number() ? x : x.clone();
    at::Tensor& alias = tensors_[x.unsafeGetTensorImpl()];
    if (alias.defined()) return alias;
    c10::Storage& storage = storages_[x.storage().unsafeGetStorageImpl()];
    if (!storage) {
      storage = c10::Storage(c10::Storage::use_byte_size_t(), x.storage().nbytes(),
                             c10::DataPtr(const_cast<void*>(x.storage().data()), at::kCPU));
    }
    TORCH_CHECK(x.numel() == 0 || storage.data() != nullptr,
                "a kernel was given a tensor whose storage is freed");
    alias = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), x.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
    alias._set_conj(x.is_conj());
    alias._set_neg(x.is_neg());
    return alias;
  }

 private:
  std::unordered_map<const void*, at::Tensor> tensors_;
  std::unordered_map<const void*, c10::Storage> storages_;
};

/// Adds exactly the bytes of a CUDA tensor, so that interleaved slices do not seem to race.
inline void add_accesses(const at::Tensor& x, bool writes, std::vector<Access>& accesses) {
  if (!x.is_cuda() || x.numel() == 0) return;
  std::vector<std::pair<size_t, size_t>> dimensions;
  for (int64_t i = 0; i < x.dim(); ++i)
    dimensions.emplace_back(x.stride(i) * x.itemsize(), x.size(i));
  std::sort(dimensions.begin(), dimensions.end());
  std::vector<size_t> starts{0};
  size_t run = x.itemsize();
  for (const auto& [stride, size] : dimensions) {
    if (stride <= run) {
      run += stride * (size - 1);
      continue;
    }
    if (!settings().has_values) {  // nothing races, and only the size counts
      run *= size;
      continue;
    }
    for (size_t i = 0, before = starts.size(); i < before * (size - 1); ++i)
      starts.push_back(starts[i] + stride);
  }
  for (const size_t start : starts)
    accesses.push_back({static_cast<const char*>(x.const_data_ptr()) + start, run, writes});
}

}  // namespace stand_in
