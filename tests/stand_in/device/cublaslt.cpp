// cublasLtMatmul with values, since our FP8 and tuned products call it themselves. The descriptors
// are the real library's, which makes them without a GPU.

#include <cublasLt.h>
#include <dlfcn.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e5m2.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "stand_in/device/device.h"
#include "stand_in/device/settings.h"

using namespace stand_in;

namespace {

template <typename T>
T read(const char* getter_name, void* descriptor, int attribute) {
  // Python loads the library privately, so a plain call would not find it.
  static void* const library = dlopen("libcublasLt.so.13", RTLD_LAZY | RTLD_NOLOAD);
  const auto getter =
      reinterpret_cast<int (*)(void*, int, void*, size_t, size_t*)>(dlsym(library, getter_name));
  T value{};
  size_t written;
  if (getter(descriptor, attribute, static_cast<void*>(&value), sizeof(value), &written) !=
      CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error("cuBLASLt hides attribute " + std::to_string(attribute));
  }
  return value;
}

template <typename T>
T read(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute) {
  return read<T>("cublasLtMatmulDescGetAttribute", operation, attribute);
}

template <typename T>
T read(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) {
  return read<T>("cublasLtMatrixLayoutGetAttribute", layout, attribute);
}

/// Stored by columns.
struct Matrix {
  const void* data;
  int type;
  int64_t rows, columns, stride;

  static Matrix of(const void* data, cublasLtMatrixLayout_t layout) {
    return {data, read<int>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE),
            read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
            read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS),
            read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD)};
  }

  bool is_fp8() const { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
  size_t element_bytes() const { return is_fp8() ? 1 : type == CUDA_R_32F ? 4 : 2; }
  bool is_aligned() const { return (uintptr_t(data) | stride * element_bytes()) % 16 == 0; }

  Access access(bool writes) const {
    return {data, data ? ((columns - 1) * stride + rows) * element_bytes() : 0, writes};
  }

  template <typename T>
  T& at(int64_t row, int64_t column) const {
    return static_cast<T*>(const_cast<void*>(data))[column * stride + row];
  }

  float get(int64_t row, int64_t column) const {
    if (type == CUDA_R_8F_E4M3) return at<c10::Float8_e4m3fn>(row, column);
    if (type == CUDA_R_8F_E5M2) return at<c10::Float8_e5m2>(row, column);
    return type == CUDA_R_32F ? at<float>(row, column) : float(at<c10::BFloat16>(row, column));
  }

  /// In fp32, column after column, or row after row.
  std::vector<float> widened(bool by_columns) const {
    std::vector<float> values(rows * columns);
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = 0; i < rows; ++i)
        values[by_columns ? j * rows + i : i * columns + j] = get(i, j);
    }
    return values;
  }
};

/// The limits that cuBLAS documents for FP8 products.
bool is_supported_in_fp8(const Matrix& a, const Matrix& b, const Matrix& d, bool is_tn) {
  const cudaDeviceProp& card = settings().card;
  return card.major * 10 + card.minor >= 89 && is_tn && a.is_aligned() && b.is_aligned() &&
         d.is_aligned() && (a.type != CUDA_R_8F_E5M2 || b.type != CUDA_R_8F_E5M2);
}

}  // namespace

/// Two algorithms, which do the same.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  *count = std::min(wanted, 2);
  std::fill_n(results, *count, cublasLtMatmulHeuristicResult_t{});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                       const cublasLtMatmulAlgo_t*,
                                       cublasLtMatmulHeuristicResult_t* result) {
  *result = {};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout,
                              const void* b_data, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c_data, cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t*,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Matrix a = Matrix::of(a_data, a_layout), b = Matrix::of(b_data, b_layout);
  const Matrix c = Matrix::of(c_data, c_layout), d = Matrix::of(d_data, d_layout);
  const bool computable = (a.is_fp8() || a.type == CUDA_R_16BF) &&
                          (d.type == CUDA_R_32F || d.type == CUDA_R_16BF) &&
                          read<int>(operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE) == 0;
  if (!computable || Rehearsal::current() != nullptr) {
    submit_opaque("this cublasLtMatmul");
    return CUBLAS_STATUS_SUCCESS;
  }

  const bool transposes_a = read<int>(operation, CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T;
  const bool transposes_b = read<int>(operation, CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T;
  if (a.is_fp8() && !is_supported_in_fp8(a, b, d, transposes_a && !transposes_b))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const int64_t inner = transposes_a ? a.rows : a.columns;
  if (inner != (transposes_b ? b.columns : b.rows) || a.rows * a.columns != d.rows * inner ||
      b.rows * b.columns != d.columns * inner || a.stride < a.rows || b.stride < b.rows) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }

  const auto scale = [&](auto attribute) {
    return Matrix{read<void*>(operation, attribute), CUDA_R_32F, 1, 1, 1};
  };
  const Matrix a_scale = scale(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
  const Matrix b_scale = scale(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
  const bool has_bias =
      read<int>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
  const Matrix bias{has_bias ? read<void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER) : nullptr,
                    CUDA_R_16BF, d.rows, 1, d.rows};
  const int bias_type = read<int>(operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
  if (has_bias && bias_type != CUDA_R_16BF && bias_type != -1) return CUBLAS_STATUS_NOT_SUPPORTED;

  const float keep = *static_cast<const float*>(beta);
  const auto multiply = [=, factor = *static_cast<const float*>(alpha)] {
    const float total_factor =
        factor * (a_scale.data ? a_scale.get(0, 0) : 1) * (b_scale.data ? b_scale.get(0, 0) : 1);
    const std::vector<float> left = a.widened(transposes_a), right = b.widened(!transposes_b);
    for (int64_t j = 0; j < d.columns; ++j) {
      for (int64_t i = 0; i < d.rows; ++i) {
        const float* row = left.data() + i * inner;
        float sum =
            total_factor * std::transform_reduce(row, row + inner, right.data() + j * inner, 0.0F);
        sum += (keep != 0 ? keep * c.get(i, j) : 0) + (has_bias ? bias.get(i, 0) : 0);
        if (d.type == CUDA_R_32F) d.at<float>(i, j) = sum;
        if (d.type == CUDA_R_16BF) d.at<c10::BFloat16>(i, j) = sum;
      }
    }
  };
  // One byte of the workspace shows a race for it, and adds nothing to the counts.
  submit(stream, {.name = "cublasLtMatmul",
                  .accesses = {a.access(false),
                               b.access(false),
                               keep != 0 ? c.access(false) : Access{},
                               a_scale.access(false),
                               b_scale.access(false),
                               bias.access(false),
                               d.access(true),
                               {workspace, std::min<size_t>(workspace_bytes, 1), true}},
                  .run = multiply,
                  .flop = 2.0 * double(d.rows * d.columns * inner)});
  return CUBLAS_STATUS_SUCCESS;
}
