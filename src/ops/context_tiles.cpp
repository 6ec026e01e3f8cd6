#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "ops/attention.h"
#include "ops/context_kernels.h"

namespace shardwright::ops::context {
namespace {

enum class Shape : uint8_t {
  kRectangle,
  kLowerTriangle,
  /// Where a window ends. With queries and keys both reversed, it is a lower triangle.
  kUpperTriangle,
};

struct Range {
  int64_t begin = 0;
  int64_t size = 0;

  at::Tensor of(const at::Tensor& x, int64_t dim = 0) const { return x.narrow(dim, begin, size); }
};

struct Tile {
  Shape shape;
  Range queries;
  Range keys;

  bool causal() const { return shape != Shape::kRectangle; }

  /// Into the kernel's order of tokens, or back.
  at::Tensor turn(const at::Tensor& x, int64_t dim = 0) const {
    return shape == Shape::kUpperTriangle ? x.flip(dim) : x;
  }
  at::Tensor read(const at::Tensor& x, const Range& range, int64_t dim = 0) const {
    return turn(range.of(x, dim), dim).to(at::toOpMathType(x.scalar_type()));
  }
  Qkv read(const Qkv& x) const { return {read(x.q, queries), read(x.k, keys), read(x.v, keys)}; }
};

/// Takes one sequence's queries at most a window at a time, so that the triangles don't overlap.
void cover(const Range& queries, const Range& keys, int64_t window, std::vector<Tile>& tiles) {
  // `begin` and `end` are positions in the sequence.
  int64_t begin = keys.size - queries.size;
  const int64_t first_query = queries.begin - begin;
  while (begin < keys.size) {
    const int64_t end = std::min(keys.size, begin + 1 < window ? window : begin + window);
    const Range block{first_query + begin, end - begin};
    tiles.push_back({Shape::kLowerTriangle, block, {keys.begin + begin, block.size}});

    const int64_t seen_by_all = std::max<int64_t>(0, end - window);
    if (seen_by_all < begin) {
      tiles.push_back({Shape::kRectangle, block, {keys.begin + seen_by_all, begin - seen_by_all}});
    }
    if (const int64_t edge = block.size - 1; seen_by_all > 0 && edge > 0) {
      tiles.push_back(
          {Shape::kUpperTriangle, {block.begin, edge}, {keys.begin + seen_by_all - edge, edge}});
    }
    begin = end;
  }
}

/// A query's lower triangle comes before its other tiles.
std::vector<Tile> tiles_of(const Suffixes& suffixes) {
  std::vector<Tile> tiles;
  Range queries;
  Range keys;
  for (size_t index = 0; index < suffixes.keys.lengths.size(); ++index) {
    queries = {queries.begin + queries.size, suffixes.queries.lengths[index]};
    keys = {keys.begin + keys.size, suffixes.keys.lengths[index]};
    cover(queries, keys, suffixes.window > 0 ? suffixes.window : keys.size, tiles);
  }
  return tiles;
}

/// Makes `whole` the attention to its own keys and those of `part`.
void merge(const Attended& whole, const Attended& part) {
  const at::Tensor weight = at::sigmoid(part.log_sum_exp - whole.log_sum_exp);
  whole.output.lerp_(part.output, weight.t().unsqueeze(2));
  whole.log_sum_exp.copy_(at::logaddexp(whole.log_sum_exp, part.log_sum_exp));
}

at::Tensor wide_zeros_like(const at::Tensor& x) {
  return at::zeros(x.sizes(), x.options().dtype(at::toOpMathType(x.scalar_type())));
}

at::Tensor as_one_batch(const at::Tensor& x) {
  return as_batch(x, x.size(0));
}

Attended cpu_forward(const Qkv& inputs, bool causal) {
  const auto [output, log_sum_exp] = at::_scaled_dot_product_flash_attention_for_cpu(
      as_one_batch(inputs.q), as_one_batch(inputs.k), as_one_batch(inputs.v), /*dropout_p=*/0,
      causal);
  return {as_tokens(output), log_sum_exp[0]};
}

Qkv cpu_backward(const at::Tensor& gradient, const Qkv& inputs, const Attended& attended,
                 bool causal) {
  const auto [q, k, v] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      as_one_batch(gradient), as_one_batch(inputs.q), as_one_batch(inputs.k),
      as_one_batch(inputs.v), as_one_batch(attended.output), attended.log_sum_exp.unsqueeze(0),
      /*dropout_p=*/0, causal);
  return {as_tokens(q), as_tokens(k), as_tokens(v)};
}

}  // namespace

const TileKernel kCpuTileKernel{cpu_forward, cpu_backward};

Attended attend_in_tiles(const TileKernel& kernel, const Qkv& inputs, const Suffixes& suffixes) {
  const at::Tensor output = wide_zeros_like(inputs.q);
  const at::Tensor log_sum_exp = output.new_empty({output.size(1), output.size(0)});
  for (const Tile& tile : tiles_of(suffixes)) {
    const Attended part = kernel.forward(tile.read(inputs), tile.causal());
    const Attended whole{tile.queries.of(output), tile.queries.of(log_sum_exp, 1)};
    if (tile.shape == Shape::kLowerTriangle) {
      whole.output.copy_(part.output);
      whole.log_sum_exp.copy_(part.log_sum_exp);
    } else {
      merge(whole, {tile.turn(part.output), tile.turn(part.log_sum_exp, 1)});
    }
  }
  return {output.to(inputs.q.scalar_type()), log_sum_exp};
}

Qkv attend_in_tiles_backward(const TileKernel& kernel, const at::Tensor& gradient,
                             const Qkv& inputs, const Attended& attended,
                             const Suffixes& suffixes) {
  Qkv sums{wide_zeros_like(inputs.q), wide_zeros_like(inputs.k), wide_zeros_like(inputs.v)};
  for (const Tile& tile : tiles_of(suffixes)) {
    const Attended whole{tile.read(attended.output, tile.queries),
                         tile.read(attended.log_sum_exp, tile.queries, 1)};
    const Qkv part =
        kernel.backward(tile.read(gradient, tile.queries), tile.read(inputs), whole, tile.causal());
    tile.queries.of(sums.q).add_(tile.turn(part.q));
    tile.keys.of(sums.k).add_(tile.turn(part.k));
    tile.keys.of(sums.v).add_(tile.turn(part.v));
  }
  return sums;
}

}  // namespace shardwright::ops::context
