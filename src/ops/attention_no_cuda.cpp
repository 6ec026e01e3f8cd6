#include "ops/attention.h"

namespace shardwright::ops {

at::Tensor fastest_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const Documents& documents, int64_t window) {
  return reference_attention(q, k, v, documents, window);
}

}  // namespace shardwright::ops
