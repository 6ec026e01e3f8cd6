#include "comm/nccl_seam.h"

namespace shardwright {

Nccl* built_in_nccl() {
  return nullptr;
}

}  // namespace shardwright
