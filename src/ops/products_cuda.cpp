// FP8 products call cuBLASLt directly, because at::_scaled_mm cannot add to its output.

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAStream.h>
#include <cublasLt.h>
#include <dlfcn.h>

#include <bit>

#include "base/check.h"
#include "ops/ops.h"
#include "ops/products.h"

namespace shardwright::ops {
namespace {

/// What NVIDIA recommends for Hopper.
constexpr uint64_t kWorkspaceBytes = uint64_t{32} << 20;
constexpr uint32_t kLeastAlignment = 16;

template <typename Signature>
class Function;

/// A function of the cuBLASLt that torch has loaded. Linking could bring in the toolkit's copy,
/// whose version need not be the one that torch's handle and cuBLAS come from.
template <typename... Parameters>
class Function<cublasStatus_t(Parameters...)> {
 public:
  explicit Function(const char* name) : name_(name), address_(dlsym(RTLD_DEFAULT, name)) {
    if (address_ == nullptr) {
      fail<InputError>("FP8 needs {}, which this torch has not loaded. Use --dtype bf16.", name);
    }
  }

  void operator()(Parameters... arguments) const {
    const cublasStatus_t status =
        reinterpret_cast<cublasStatus_t (*)(Parameters...)>(address_)(arguments...);
    if (status != CUBLAS_STATUS_SUCCESS) {
      fail("{} failed with cuBLAS status {}", name_, static_cast<int>(status));
    }
  }

 private:
  const char* name_;
  void* address_;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is the name being declared
#define CUBLASLT_FUNCTION(member, name) Function<decltype(name)> member{#name};

/// The descriptors live on the stack, so none has to be destroyed.
struct CublasLt {
  CUBLASLT_FUNCTION(init_operation, cublasLtMatmulDescInit_internal)
  CUBLASLT_FUNCTION(set_operation, cublasLtMatmulDescSetAttribute)
  CUBLASLT_FUNCTION(init_layout, cublasLtMatrixLayoutInit_internal)
  CUBLASLT_FUNCTION(init_preference, cublasLtMatmulPreferenceInit_internal)
  CUBLASLT_FUNCTION(set_preference, cublasLtMatmulPreferenceSetAttribute)
  CUBLASLT_FUNCTION(choose, cublasLtMatmulAlgoGetHeuristic)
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
      fail("an FP8 product cannot take {}", c10::toString(x.scalar_type()));
  }
}

/// The largest power of two that divides the address, as far as cuBLASLt cares.
uint32_t alignment_of(const at::Tensor& x) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(x.const_data_ptr()) | 256U;
  return uint32_t{1} << std::countr_zero(address);
}

/// cuBLAS counts by columns, so it sees each of our matrices as its transpose. It computes
/// total' = right @ left', and so its A is our right, transposed back, and its B our left.
cublasLtMatrixLayoutOpaque_t layout_of(const at::Tensor& x) {
  cublasLtMatrixLayoutOpaque_t layout{};
  library().init_layout(&layout, sizeof(layout), type_of(x), x.size(1), x.size(0), x.size(1));
  return layout;
}

cublasLtMatmulDescOpaque_t operation_of(const Fp8Product& product) {
  cublasLtMatmulDescOpaque_t operation{};
  library().init_operation(&operation, sizeof(operation), CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    library().set_operation(&operation, attribute, static_cast<const void*>(&value), sizeof(value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.right.scale.const_data_ptr());
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.left.scale.const_data_ptr());
  set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(product.fast_sums));
  if (product.bias.defined()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.const_data_ptr());
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(product.bias));
  }
  return operation;
}

cublasLtMatmulPreferenceOpaque_t preference_of(const at::Tensor& total, const Fp8Product& product) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  library().init_preference(&preference, sizeof(preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    library().set_preference(&preference, attribute, &value, sizeof(value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.right.values));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.left.values));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(total));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(total));
  return preference;
}

void multiply(const at::Tensor& total, Write write, const Fp8Product& product) {
  const c10::DeviceGuard guard(total.device());
  cublasLtHandle_t handle = at::cuda::getCurrentCUDABlasLtHandle();
  auto operation = operation_of(product);
  auto preference = preference_of(total, product);
  auto a = layout_of(product.right.values);
  auto b = layout_of(product.left.values);
  auto c = layout_of(total);

  cublasLtMatmulHeuristicResult_t choice{};
  int choices = 0;
  library().choose(handle, &operation, &a, &b, &c, &c, &preference, 1, &choice, &choices);
  if (choices == 0) {
    fail<InputError>("cuBLASLt has no FP8 product of {} by {} for this GPU. Use --dtype bf16.",
                     product.left.values.sizes(), product.right.values.t().sizes());
  }
  const at::Tensor workspace = at::empty({kWorkspaceBytes}, total.options().dtype(at::kByte));
  const float one = 1;
  const float keep = write == Write::kAdd ? 1 : 0;
  library().multiply(handle, &operation, &one, product.right.values.const_data_ptr(), &a,
                     product.left.values.const_data_ptr(), &b, &keep, total.const_data_ptr(), &c,
                     total.mutable_data_ptr(), &c, &choice.algo, workspace.mutable_data_ptr(),
                     kWorkspaceBytes, c10::cuda::getCurrentCUDAStream().stream());
}

}  // namespace

void check_fp8_device(at::Device device) {
  if (device.is_cpu()) return;
  const cudaDeviceProp& card = *at::cuda::getDeviceProperties(device.index());
  if (std::pair(card.major, card.minor) < std::pair(8, 9)) {
    fail<InputError>(
        "FP8 needs a GPU of compute capability 8.9 or more (Ada, Hopper or newer), but this {} "
        "has {}.{}. Use --dtype bf16.",
        static_cast<const char*>(card.name), card.major, card.minor);
  }
  library();
}

void write_fp8_product(const at::Tensor& total, Write write, const Fp8Product& product) {
  if (!total.is_cuda()) return write_reference_fp8_product(total, write, product);

  Fp8Product aligned = product;
  if (product.bias.defined() && alignment_of(product.bias) < kLeastAlignment) {
    aligned.bias = product.bias.clone();
  }
  if (alignment_of(total) >= kLeastAlignment) return multiply(total, write, aligned);
  const at::Tensor copy = total.clone();
  multiply(copy, write, aligned);
  total.copy_(copy);
}

}  // namespace shardwright::ops
