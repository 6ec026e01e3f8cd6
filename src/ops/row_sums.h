#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright::ops {

/// The gradient of vectors that follow each other, such as biases: the sum of the matrix `rows`, in
/// at least fp32. It goes to their sink if there is one, and the result is then undefined.
at::Tensor sum_rows_for(at::TensorList vectors, const at::Tensor& rows);

}  // namespace shardwright::ops
