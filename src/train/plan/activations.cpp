// This follows Decoder::run_layer and the operators in src/ops, tensor by tensor.

#include "train/plan/activations.h"

namespace shardwright::plan {
namespace {

class Counter {
 public:
  Counter(const Workload& work, const Choice& choice)
      : work_(work),
        config_(work.config),
        lora_(work.options.lora),
        tokens_(work.tokens(choice)),
        item_(work.compute_bytes()),
        stream_(tokens_ * config_.hidden_size * item_),
        queries_(tokens_ * config_.heads * config_.head_dim),
        keys_(tokens_ * config_.kv_heads * config_.head_dim),
        selective_(choice.recompute == Recompute::selective) {}

  int64_t stream() const { return stream_; }

  Activations embedding() const {
    const int64_t indices = 4 * tokens_ * static_cast<int64_t>(sizeof(int64_t));
    return {indices + tokens_ * config_.head_dim * kWide, 2 * stream_};
  }

  Activations attention(const Block& block) const {
    const int64_t qkv = (queries_ + 2 * keys_) * item_;
    const int64_t output = queries_ * item_;
    int64_t kept = stream_ + kept_input(block.first) + qkv + output +
                   kept_by_adapters(block.second) + tokens_ * (1 + config_.heads) * kWide;
    if (config_.qk_norm && !selective_) kept += (queries_ + keys_) * item_;
    if (work_.team_size() > 1) kept += output;  // before and after the exchange
    // A GPU's fused kernels sum the queries' gradient in fp32, and give each head its own keys'.
    const int64_t in_kernel = work_.on_cpu ? 0 : queries_ * (kWide + 2 * item_);
    const int64_t backward = output + qkv + std::max(qkv, in_kernel) + gathered_keys();
    return {kept, 2 * stream_ + std::max(backward, in_products(block))};
  }

  Activations mlp(const Block& block) const {
    const int64_t inner = tokens_ * config_.mlp_size * item_;
    const int64_t activated = kept_input(block.second);
    // SwiGLU's backward has a gradient for its output and its input, but no longer the output.
    const int64_t backward = 3 * inner - std::min(activated, inner);
    return {stream_ + kept_input(block.first) + 2 * inner + activated,
            2 * stream_ + std::max(backward, in_products(block))};
  }

  /// The last residual, its norm, the rows that predict a target, and their gradient.
  Activations head() const { return {stream_, 3 * stream_}; }

 private:
  /// Of an input that a norm or SwiGLU made.
  int64_t kept_input(const Product& product) const {
    const int64_t elements = tokens_ * product.inputs;
    if (selective_) return tokens_ * product.adapters * lora_.rank * item_;
    if (!lora_.enabled()) return elements * (work_.options.fp8 ? 1 : item_);
    const bool is_read = product.adapters > 0 && lora_.dropout == 0;
    return (is_read ? elements * item_ : 0) + kept_by_adapters(product);
  }

  int64_t kept_by_adapters(const Product& product) const {
    const int64_t dropped = lora_.dropout > 0 && !selective_ ? product.inputs * (item_ + 1) : 0;
    const int64_t block_matrix = product.adapters > 1 ? product.outputs * lora_.rank * item_ : 0;
    return product.adapters * (tokens_ * (lora_.rank * item_ + dropped) + block_matrix);
  }

  int64_t in_products(const Block& block) const {
    return std::max(in_product(block.first), in_product(block.second));
  }

  int64_t in_product(const Product& product) const {
    const int64_t weights = product.inputs * product.outputs;
    int64_t bytes = tokens_ * (product.inputs + product.outputs) * item_;
    if (work_.on_cpu && item_ < work_.state_bytes()) bytes += bytes / item_ * kWide;  // widened
    if (product.has_gaps) bytes += weights * item_;
    if (product.adapters > 0 && lora_.dropout > 0) {
      bytes += 2 * tokens_ * product.inputs * static_cast<int64_t>(sizeof(int64_t));  // the hash
    }
    if (!work_.options.fp8) return bytes;
    const int64_t narrowed = weights + tokens_ * (2 * product.outputs + product.inputs);
    return bytes + narrowed * (work_.on_cpu ? 1 + kWide : 1);
  }

  /// Teams gather the pass's keys and values, copy those that a call reads, and make their
  /// gradients, which they sum in fp32.
  int64_t gathered_keys() const {
    const int64_t teams = work_.context / work_.team_size();
    return teams == 1 ? 0 : 2 * keys_ * teams * (3 * item_ + kWide);
  }

  const Workload& work_;
  const DecoderConfig& config_;
  const LoraConfig& lora_;
  int64_t tokens_;
  int64_t item_;
  int64_t stream_;   ///< bytes of one tensor of the residual stream
  int64_t queries_;  ///< elements, as are the keys
  int64_t keys_;
  bool selective_;
};

}  // namespace

Activations activations_of(const Block& block, const Workload& work, const Choice& choice) {
  const Counter counter(work, choice);
  if (block.kind == Block::Kind::embedding) return counter.embedding();
  if (block.kind == Block::Kind::head) return counter.head();

  const bool is_mlp = block.kind == Block::Kind::mlp;
  const Activations own = is_mlp ? counter.mlp(block) : counter.attention(block);
  if (choice.recompute != Recompute::full) return own;
  if (!is_mlp) return {counter.stream(), own.kept + own.passing};
  return {0, counter.attention(*std::prev(&block)).kept + own.kept + own.passing};
}

}  // namespace shardwright::plan
