#include "ops/cublaslt.h"

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAStream.h>
#include <dlfcn.h>

#include "base/check.h"

namespace shardwright::ops {
namespace {

/// What NVIDIA recommends for Hopper.
constexpr uint64_t kWorkspaceBytes = uint64_t{32} << 20;
constexpr uint32_t kAlignment = 16;

template <typename Signature>
class Function;

/// A function of the cuBLASLt that torch has loaded. Linking could bring in the toolkit's copy,
/// whose version need not be the one that torch's handle and cuBLAS come from.
template <typename... Parameters>
class Function<cublasStatus_t(Parameters...)> {
 public:
  explicit Function(const char* name) : name_(name), address_(dlsym(RTLD_DEFAULT, name)) {
    if (address_ == nullptr) {
      fail<InputError>("FP8 and --tune need {}, which this torch has not loaded", name);
    }
  }

  cublasStatus_t attempt(Parameters... arguments) const {
    return reinterpret_cast<cublasStatus_t (*)(Parameters...)>(address_)(arguments...);
  }

  void operator()(Parameters... arguments) const {
    if (const cublasStatus_t status = attempt(arguments...); status != CUBLAS_STATUS_SUCCESS) {
      fail("{} failed with cuBLAS status {}", name_, static_cast<int>(status));
    }
  }

 private:
  const char* name_;
  void* address_;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is the name being declared
#define CUBLASLT_FUNCTION(member, name) Function<decltype(name)> member{#name};

struct CublasLt {
  CUBLASLT_FUNCTION(init_operation, cublasLtMatmulDescInit_internal)
  CUBLASLT_FUNCTION(set_operation, cublasLtMatmulDescSetAttribute)
  CUBLASLT_FUNCTION(init_layout, cublasLtMatrixLayoutInit_internal)
  CUBLASLT_FUNCTION(init_preference, cublasLtMatmulPreferenceInit_internal)
  CUBLASLT_FUNCTION(set_preference, cublasLtMatmulPreferenceSetAttribute)
  CUBLASLT_FUNCTION(choose, cublasLtMatmulAlgoGetHeuristic)
  CUBLASLT_FUNCTION(check, cublasLtMatmulAlgoCheck)
  CUBLASLT_FUNCTION(multiply, cublasLtMatmul)
};

const CublasLt& library() {
  static const CublasLt functions;
  return functions;
}

cudaDataType type_of(const at::Tensor& x) {
  switch (x.scalar_type()) {
    case at::kFloat8_e4m3fn:
      return CUDA_R_8F_E4M3;
    case at::kFloat8_e5m2:
      return CUDA_R_8F_E5M2;
    case at::kBFloat16:
      return CUDA_R_16BF;
    case at::kFloat:
      return CUDA_R_32F;
    default:
      fail("cuBLASLt is not given {} here", c10::toString(x.scalar_type()));
  }
}

bool lies_by_rows(const at::Tensor& x) {
  return x.stride(1) == 1;
}

/// cuBLAS counts by columns, so it sees a matrix that lies by rows as its transpose. It computes
/// total' = right' @ left', and so its A is our right, and its B our left.
cublasLtMatrixLayoutOpaque_t layout_of(const at::Tensor& matrix) {
  const at::Tensor x = lies_by_rows(matrix) ? matrix : matrix.t();
  cublasLtMatrixLayoutOpaque_t layout{};
  library().init_layout(&layout, sizeof(layout), type_of(x), x.size(1), x.size(0),
                        std::max(x.stride(0), x.size(1)));
  return layout;
}

bool is_aligned(const at::Tensor& x) {
  const int64_t pitch = x.dim() == 2 ? x.stride(lies_by_rows(x) ? 0 : 1) * x.element_size() : 0;
  return (reinterpret_cast<uintptr_t>(x.const_data_ptr()) | pitch) % kAlignment == 0;
}

}  // namespace

void LtProduct::check_library() {
  library();
}

bool LtProduct::accepts(const at::Tensor& total, const Product& product) {
  const auto is_dense = [](const at::Tensor& x) {
    return x.size(0) > 1 && x.size(1) > 1 && std::min(x.stride(0), x.stride(1)) == 1 &&
           is_aligned(x);
  };
  return is_dense(total) && total.is_contiguous() && is_dense(product.left) &&
         is_dense(product.right) && (!product.bias.defined() || is_aligned(product.bias));
}

LtProduct::LtProduct(const at::Tensor& total, Product product, Scales scales)
    : product_(std::move(product)),
      scales_(std::move(scales)),
      a_(layout_of(product_.right)),
      b_(layout_of(product_.left)),
      c_(layout_of(total)) {
  library().init_operation(&operation_, sizeof(operation_), CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    library().set_operation(&operation_, attribute, static_cast<const void*>(&value),
                            sizeof(value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, lies_by_rows(product_.right) ? CUBLAS_OP_N : CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_TRANSB, lies_by_rows(product_.left) ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (scales_.left.defined()) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales_.right.const_data_ptr());
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales_.left.const_data_ptr());
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(scales_.fast_sums));
  }
  if (product_.bias.defined()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product_.bias.const_data_ptr());
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(product_.bias));
  }
}

std::vector<LtProduct::Algorithm> LtProduct::algorithms(int count) const {
  const c10::DeviceGuard guard(product_.left.device());
  cublasLtMatmulPreferenceOpaque_t preference{};
  library().init_preference(&preference, sizeof(preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    library().set_preference(&preference, attribute, &value, sizeof(value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // Partial sums in bf16 would be another result, not another speed.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(matrix, kAlignment);
  }
  std::vector<cublasLtMatmulHeuristicResult_t> choices(count);
  const cublasStatus_t status =
      library().choose.attempt(at::cuda::getCurrentCUDABlasLtHandle(), &operation_, &a_, &b_, &c_,
                               &c_, &preference, count, choices.data(), &count);
  std::vector<Algorithm> found(status == CUBLAS_STATUS_SUCCESS ? count : 0);
  for (size_t i = 0; i < found.size(); ++i) found[i] = choices[i].algo;
  return found;
}

bool LtProduct::can_use(const Algorithm& algorithm) const {
  const c10::DeviceGuard guard(product_.left.device());
  cublasLtMatmulHeuristicResult_t result{};
  return library().check.attempt(at::cuda::getCurrentCUDABlasLtHandle(), &operation_, &a_, &b_, &c_,
                                 &c_, &algorithm, &result) == CUBLAS_STATUS_SUCCESS &&
         result.workspaceSize <= kWorkspaceBytes;
}

void LtProduct::run(const at::Tensor& total, Write write, const Algorithm& algorithm) const {
  const c10::DeviceGuard guard(total.device());
  const at::Tensor workspace = at::empty({kWorkspaceBytes}, total.options().dtype(at::kByte));
  const auto scale = static_cast<float>(product_.scale);
  const float keep = write == Write::kAdd ? 1 : 0;
  library().multiply(at::cuda::getCurrentCUDABlasLtHandle(), &operation_, &scale,
                     product_.right.const_data_ptr(), &a_, product_.left.const_data_ptr(), &b_,
                     &keep, total.const_data_ptr(), &c_, total.mutable_data_ptr(), &c_, &algorithm,
                     workspace.mutable_data_ptr(), kWorkspaceBytes,
                     c10::cuda::getCurrentCUDAStream().stream());
}

}  // namespace shardwright::ops
