#include "ops/attention.h"

namespace shardwright::ops {

std::vector<AttentionKernel> fused_attention_kernels(const AttentionCall& /*call*/,
                                                     AttentionBackend /*backend*/) {
  return {};
}

}  // namespace shardwright::ops
