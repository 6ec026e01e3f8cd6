#pragma once

#include <map>

#include "ops/kernels.h"
#include "ops/recompute.h"
#include "shardwright/blocks/batch.h"
#include "shardwright/blocks/description.h"
#include "shardwright/comm/group.h"

/// A block is one file with its weights' names and shapes, its forward, and what that costs. It
/// holds no tensor and never changes, so the plan and the running model share it.
namespace shardwright {

namespace ops {
class HeadExchange;
}
class RouterLoad;

/// An index into ModelDescription::weights.
using WeightId = size_t;

/// What a model's blocks run with. It outlives their backward.
struct Runtime {
  std::vector<at::Tensor> weights;            ///< the full tensors, by WeightId
  std::map<WeightId, WeightId> copies;        ///< the trained ones, by what they stand for
  std::map<WeightId, ops::Frozen> quantized;  ///< `weights` has only their codes
  std::map<WeightId, at::Tensor> tokens;      ///< of each weight that has some rows of a table
  bool selective = false;                     ///< backward remakes what needs no GEMM
  bool tiled_mlp = false;
  bool fp8 = false;
  bool tuned = false;
  ops::AttentionBackend attention = ops::AttentionBackend::automatic;
  /// By each GEMM's first weight. While this is set, the weights must not change.
  std::optional<std::map<WeightId, ops::Fp8Cast>> fp8_casts;
  std::map<WeightId, at::Tensor> feature_keys;  ///< for the dropout before each adapter
  Group expert_ranks;                           ///< they divide each stack of experts
  /// Runs a module's forward, as a call of its unit if it has one.
  std::function<at::Tensor(const std::string& path, c10::function_ref<at::Tensor()> forward)>
      within = [](const std::string& /*path*/, auto forward) { return forward(); };
};

struct Inputs {
  const at::Tensor& weight(WeightId id) const {
    const auto copy = batch.uses_adapters ? runtime->copies.find(id) : runtime->copies.end();
    return runtime->weights[copy == runtime->copies.end() ? id : copy->second];
  }
  /// For a matrix that may be quantized.
  ops::Frozen frozen(WeightId id) const {
    const auto found = runtime->quantized.find(id);
    return found == runtime->quantized.end() ? ops::Frozen::dense(weight(id)) : found->second;
  }
  ops::Amax amax() const { return runtime->fp8 ? ops::Amax::kFind : ops::Amax::kSkip; }

  Runtime* runtime;
  Batch batch;
  std::vector<ops::RotaryTable> rotaries;
  /// For the models that have such blocks.
  std::shared_ptr<const ops::HeadExchange> recurrence;
  std::shared_ptr<RouterLoad> router_load;
};

constexpr int64_t kFp32Bytes = sizeof(float);
constexpr int64_t kIndexBytes = sizeof(int64_t);

/// What one micro-batch asks of a block on one rank.
struct Load {
  int64_t tokens = 0;
  int64_t seq_len = 1;
  int64_t hidden_size = 0;
  int64_t item = kFp32Bytes;  ///< bytes of an element in the compute dtype
  int64_t state_item = kFp32Bytes;
  int64_t shard_ranks = 1;
  int64_t context = 1;
  int64_t expert_ranks = 1;
  bool on_cpu = true;
  bool selective = false;
  bool tiled_mlp = false;
  bool fp8 = false;

  /// The bytes of one tensor of the residual stream.
  int64_t hidden_bytes() const { return tokens * hidden_size * item; }
};

struct Cost {
  int64_t kept = 0;     ///< bytes of activations, from its forward to its backward
  int64_t passing = 0;  ///< the most that it holds beside those, while it runs
  int64_t logits = 0;   ///< the same for a head's chunk
  bool is_chunked = false;
  std::vector<int64_t> gradients;  ///< the elements that each GEMM trains, in forward's order
  int64_t fp8_weights = 0;         ///< the elements that FP8 would cast
  int64_t forward_flop = 0;        ///< for one token, as is the next
  int64_t backward_flop = 0;
  int64_t forward_sent = 0;  ///< bytes to context peers, as is the next
  int64_t backward_sent = 0;
  int64_t sent_to_experts = 0;  ///< by forward and backward
};

class Block {
 public:
  enum class Role { embedding, inner, head };

  explicit Block(std::string path, Role role = Role::inner) : path_(std::move(path)), role_(role) {}
  virtual ~Block() = default;

  /// Of its module.
  const std::string& path() const { return path_; }
  Role role() const { return role_; }
  virtual Cost cost(const Load& load) const = 0;
  /// The widths of the GEMMs that FP8 would take, as a config names them.
  virtual std::map<std::string, int64_t> gemm_widths() const { return {}; }

 private:
  std::string path_;
  Role role_;
};

/// A block whose input is a norm's output, and whose output is added to the residual stream. Each
/// kind names its module's type, for a wrap policy, as kModuleType.
class Sublayer : public Block {
 public:
  using Block::Block;
  virtual at::Tensor forward(const ops::Remakable& x, const Inputs& inputs) const = 0;
};

/// For a block that reads its input in several places: they take `x.value` as kept, and it is
/// remade once, for the block's `result`.
inline at::Tensor remade_once(const at::Tensor& result, const ops::Remakable& x,
                              const Inputs& inputs) {
  return inputs.runtime->selective ? ops::remake_in_backward(result, x) : result;
}

/// As [outputs, inputs], unless it is a stack.
inline ops::Packing packing_of(const WeightInfo& weight) {
  const std::vector<int64_t>& shape = weight.shape;
  if (shape.size() == 3) return {weight.quantization, shape[0], shape[1], shape[2]};
  if (weight.experts > 0)
    return {weight.quantization, weight.experts, shape[0] / weight.experts, shape[1]};
  return {weight.quantization, 1, shape[weight.is_transposed ? 1 : 0],
          shape[weight.is_transposed ? 0 : 1]};
}

/// Whether `path` is the module `outer`, or inside it.
inline bool is_within(const std::string& path, const std::string& outer) {
  return outer.empty() || path == outer || path.starts_with(outer + ".");
}

}  // namespace shardwright
