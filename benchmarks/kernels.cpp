// Times each kernel beside its ATen reference, on a GPU if there is one.

#include "ops/kernels.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>

#include "ops/attention.h"
#include "optim/adamw_update_kernels.h"
#include "shardwright/base/error.h"

namespace shardwright {
namespace {

struct Workload {
  std::string name;
  at::TensorOptions options;
  int64_t documents;
  int64_t length;
  int64_t width;
  int64_t mlp_width;
  int64_t heads;
  int64_t kv_heads;
  int64_t vocabulary;

  int64_t tokens() const { return documents * length; }
  int64_t head_dim() const { return width / heads; }
  at::Tensor random(at::IntArrayRef shape) const { return at::randn(shape, options); }
};

Workload choose_workload() {
  if (at::hasCUDA()) {
    const auto options = at::device(at::Device(at::kCUDA, 0)).dtype(at::kBFloat16);
    return {"Qwen2.5-1.5B", options, 16, 1024, 1536, 8960, 12, 2, 151936};
  }
  return {"SmolLM2-135M", at::device(at::kCPU).dtype(at::kFloat), 1, 128, 576, 1536, 9, 3, 49152};
}

/// The median of several rounds, after one that warms up. The device is waited for once a round.
double seconds_per_call(const Workload& work, const std::function<void()>& call) {
  using Clock = std::chrono::steady_clock;
  const int calls = work.options.device().is_cpu() ? 2 : 50;
  const at::Tensor marker = at::zeros({}, work.options);
  std::array<double, 6> rounds{};
  for (double& seconds : rounds) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < calls; ++i) call();
    marker.item();
    seconds = std::chrono::duration<double>(Clock::now() - start).count() / calls;
  }
  std::sort(rounds.begin() + 1, rounds.end());
  return rounds[3];
}

/// Times `call(true)`, which is ours, and `call(false)`. `bytes` is the least that any
/// implementation must read and write, or 0 if memory is not the limit.
void compare(const Workload& work, std::string_view name, size_t bytes,
             const std::function<void(bool)>& call) {
  const double ours = seconds_per_call(work, [&] { call(true); });
  const double reference = seconds_per_call(work, [&] { call(false); });
  const std::string rate =
      bytes == 0 ? "" : fmt::format("{:.1f}", static_cast<double>(bytes) / ours / 1e9);
  fmt::print("{:<32}{:>10.3f}{:>10}{:>14.3f}{:>9.1f}x\n", name, ours * 1e3, rate, reference * 1e3,
             reference / ours);
}

const ops::Kernels& kernels(bool ours, const at::Tensor& x) {
  return ours ? ops::kernels_for(x) : ops::reference_kernels();
}

/// The rate that the others should be near.
void time_copy(const Workload& work) {
  const at::Tensor source = work.random({work.tokens(), work.mlp_width});
  const at::Tensor target = at::empty_like(source);
  compare(work, "plain copy", 2 * source.nbytes(), [&](bool) { target.copy_(source); });
}

void time_norm(const Workload& work, const std::string& name, const at::Tensor& x, bool adds) {
  const auto another = [&] { return work.random(x.sizes()); };
  const at::Tensor residual = adds ? another() : at::Tensor();
  const at::Tensor weight = work.random({x.size(-1)});
  std::array<ops::NormResult, 2> results;
  compare(work, name, (adds ? 4 : 2) * x.nbytes(), [&](bool ours) {
    results[ours] = kernels(ours, x).add_rms_norm(x, residual, weight, 1e-6);
  });
  const at::Tensor gradient = another();
  compare(work, name + ", backward", (adds ? 4 : 3) * x.nbytes(), [&](bool ours) {
    kernels(ours, x).add_rms_norm_backward(
        {gradient, residual, results[ours].sum, results[ours].inverse_rms, weight});
  });
}

/// q, k and v as slices of one projection.
std::vector<at::Tensor> random_heads(const Workload& work) {
  return work.random({work.tokens(), work.heads + 2 * work.kv_heads, work.head_dim()})
      .split_with_sizes({work.heads, work.kv_heads, work.kv_heads}, 1);
}

void time_rope(const Workload& work) {
  const at::Tensor q = random_heads(work)[0];
  const at::Tensor angles = work.random({work.tokens(), work.head_dim() / 2}).to(at::kFloat);
  const ops::RotaryTable table{angles.cos(), angles.sin()};
  compare(work, "RoPE", 2 * (q.nbytes() + angles.nbytes()),
          [&](bool ours) { kernels(ours, q).rope(q, table, ops::Rotation::kForward); });
}

void time_swiglu(const Workload& work) {
  const at::Tensor gate_up = work.random({work.tokens(), 2 * work.mlp_width});
  const at::Tensor gradient = work.random({work.tokens(), work.mlp_width});
  compare(work, "SwiGLU", 3 * gradient.nbytes(),
          [&](bool ours) { kernels(ours, gate_up).swiglu(gate_up); });
  compare(work, "SwiGLU, backward", 5 * gradient.nbytes(),
          [&](bool ours) { kernels(ours, gate_up).swiglu_backward(gradient, gate_up); });
}

void time_cross_entropy(const Workload& work) {
  const at::Tensor logits = work.random({work.length, work.vocabulary});
  const at::Tensor labels =
      at::randint(work.vocabulary, {work.length}, work.options.dtype(at::kLong));
  compare(work, "cross-entropy and gradient", 2 * logits.nbytes(),
          [&](bool ours) { kernels(ours, logits).cross_entropy(logits, labels, true); });
}

void time_attention(const Workload& work, std::string_view name,
                    const std::vector<int64_t>& lengths) {
  const ops::Documents documents(lengths, work.options.device());
  std::vector<at::Tensor> qkv = random_heads(work);
  for (at::Tensor& part : qkv) part = part.detach().requires_grad_();
  const at::Tensor gradient = work.random(qkv[0].sizes());
  compare(work, name, 0, [&](bool ours) {
    const auto attend = ours ? ops::attention : ops::reference_attention;
    torch::autograd::grad({attend(qkv[0], qkv[1], qkv[2], documents, 0)}, qkv, {gradient});
  });
}

/// On the fp32 state of one layer's MLP.
void time_optimizer(const Workload& work) {
  const at::Device device = work.options.device();
  const auto random = [&] { return at::rand({work.mlp_width * work.width}, at::device(device)); };
  std::vector<AdamWSlice> slices(3);
  std::vector<at::Tensor> gradients;
  for (AdamWSlice& slice : slices) {
    slice = {random(), random(), random(), random(), at::zeros({}, work.options.dtype(at::kLong))};
    gradients.push_back(slice.gradient);
  }
  const auto pick = [&](bool ours) {
    return ours ? &adamw::kernels_for(device) : &adamw::reference_kernels();
  };
  const size_t bytes = slices.size() * gradients[0].nbytes();
  const at::Tensor norm = at::ones({}, at::device(device));
  compare(work, "AdamW", 7 * bytes, [&](bool ours) { pick(ours)->update(slices, norm, 1); });
  compare(work, "sum of squares", bytes,
          [&](bool ours) { pick(ours)->sum_of_squares(gradients, device); });
}

void time_all(const Workload& work) {
  fmt::print("{} shape, {} x {} tokens, {} on {}\n", work.name, work.documents, work.length,
             c10::toString(work.options.dtype().toScalarType()), work.options.device().str());
  if (work.options.device().is_cpu()) {
    fmt::print("There is no GPU. On the CPU only the last two rows differ from their reference.\n");
  }
  fmt::print("\n{:<32}{:>10}{:>10}{:>14}{:>10}\n", "", "ms", "GB/s", "reference ms", "speed-up");
  time_copy(work);
  time_norm(work, "residual + RMSNorm", work.random({work.tokens(), work.width}), true);
  time_norm(work, "RMSNorm of heads", random_heads(work)[0], false);
  time_rope(work);
  time_swiglu(work);
  time_cross_entropy(work);
  std::vector<int64_t> lengths(work.documents, work.length);
  time_attention(work, "attention both ways, equal", lengths);
  lengths.back() -= 37;
  lengths.push_back(37);
  time_attention(work, "attention both ways, unequal", lengths);
  time_optimizer(work);
}

}  // namespace
}  // namespace shardwright

int main() {
  try {
    shardwright::time_all(shardwright::choose_workload());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", shardwright::message_of(error).c_str());
    return 1;
  }
}
