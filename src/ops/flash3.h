#pragma once

#include "ops/attention.h"

/// FlashAttention 3, through the operators that its own library gives torch. We link none of it.
namespace shardwright::ops {

/// Whether that library is loaded, and made for this GPU and these heads.
bool suits_flash3(const AttentionCall& call);

at::Tensor flash3_attention(const AttentionCall& call);

}  // namespace shardwright::ops
