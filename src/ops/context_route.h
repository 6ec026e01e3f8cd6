#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shardwright/comm/group.h"

namespace shardwright::ops::context {

/// An all-to-all of rows among some members of a group, this rank among them.
struct Route {
  Group group;
  Label label;
  std::vector<int> peers;
  std::vector<int64_t> sent;      ///< how many rows go to each peer
  std::vector<int64_t> received;  ///< how many come from each

  /// Takes and gives rows that lie peer after peer. Autograd doesn't see it.
  at::Tensor carry(const at::Tensor& rows) const;
  /// The way back, for gradients.
  Route backward() const;
};

/// Route::carry, differentiable.
at::Tensor exchange_rows(const at::Tensor& rows, const Route& route);

}  // namespace shardwright::ops::context
