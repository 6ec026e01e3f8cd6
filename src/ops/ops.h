#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

/// The decoder's operators, all differentiable. Tokens lie end to end along dimension 0, with no
/// batch dimension and no padding. None of them makes the host wait for a device.
///
/// Weights may be sharded parameters, whose memory is valid only inside their unit's forward and
/// backward, and moves between the two. So an operator saves the weight itself, never a pointer.
namespace shardwright::ops {

/// x [tokens, in] times the weights [out_i, in] stacked by rows, plus the biases (none, or one for
/// each weight): [tokens, sum of out_i]. One product with no copy when the weights lie end to end.
at::Tensor linear(const at::Tensor& x, at::TensorList weights, at::TensorList biases = {});

struct Normed {
  at::Tensor normed;
  at::Tensor sum;  ///< x + residual, the next residual
};

/// RMSNorm of x + residual over the last dimension. `residual` may be undefined.
Normed add_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                    double eps);

/// The cosines and sines of each token's rotary angles: [tokens, head_dim / 2], always fp32.
struct RotaryTable {
  at::Tensor cos;
  at::Tensor sin;
};

/// Rotates x [tokens, heads, head_dim], pairing element i with i + head_dim / 2. Tokens may be
/// strided, as in a slice of a fused projection.
at::Tensor rope(const at::Tensor& x, const RotaryTable& table);

/// silu(gate) * up, for gate_up [tokens, 2 * width] with the gate first.
at::Tensor swiglu(const at::Tensor& gate_up);

/// Where the documents of a batch start and end.
struct Documents {
  Documents(std::vector<int64_t> lengths, at::Device device);

  std::vector<int64_t> lengths;
  at::Tensor offsets;  ///< int32 [documents + 1], on the device
};

/// Causal attention inside each document. q is [tokens, heads, head_dim]; k and v may have fewer
/// heads. With `window` > 0 a token sees that many tokens, itself included. Shaped as q.
at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     const Documents& documents, int64_t window);

struct HeadLoss {
  at::Tensor loss;     ///< fp32 scalar: `scale` times the sum of the targets' losses
  at::Tensor correct;  ///< int64 scalar: how many targets had the largest logit
};

/// Cross-entropy of hidden [targets, width] times weight [vocabulary, width] against labels
/// (int64 [targets], all valid; there may be none). The logits exist `chunk_rows` rows at a time;
/// 0 chooses by size.
HeadLoss head_loss(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& labels,
                   double scale, int64_t chunk_rows = 0);

using Block = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

/// Runs `block` without keeping its activations, and again in backward. The gradients of the
/// weights that it uses accumulate as usual, even if no input needs a gradient.
std::vector<at::Tensor> recompute(Block block, const std::vector<at::Tensor>& inputs);

}  // namespace shardwright::ops
