#include "base/parallel.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

namespace shardwright {

void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  const int64_t parts = std::min<int64_t>(at::get_num_threads(), count / grain);
  if (parts <= 1) return body(0, count);

  // A TensorIterator's loop is the one exported function that runs a callback on torch's threads.
  const at::Tensor numbers = at::arange(parts, at::kLong);
  const auto run_parts = [&](char** data, const int64_t* strides, int64_t size) {
    for (int64_t i = 0; i < size; ++i) {
      const int64_t part = *reinterpret_cast<const int64_t*>(data[0] + i * strides[0]);
      body(count * part / parts, count * (part + 1) / parts);
    }
  };
  at::TensorIteratorConfig().add_const_input(numbers).build().for_each(run_parts, /*grain_size=*/1);
}

}  // namespace shardwright
