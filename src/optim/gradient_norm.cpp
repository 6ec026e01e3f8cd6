#include "shardwright/optim/gradient_norm.h"

#include <ATen/ATen.h>

#include "shardwright/optim/adamw_update.h"

namespace shardwright {

at::Tensor gradient_norm(const Engine& engine) {
  const at::Device device = engine.groups().device;
  std::vector<at::Tensor> on_device;
  std::vector<at::Tensor> offloaded;
  for (const ShardedParameter* parameter : engine.parameters()) {
    const at::Tensor gradient = parameter->gradient();
    if (gradient.defined())
      (gradient.device() == device ? on_device : offloaded).push_back(gradient);
  }
  const at::Tensor squares = sum_of_squares(on_device, device).view(1);
  if (!offloaded.empty()) squares.add_(sum_of_squares(offloaded, at::kCPU));
  // Replicas hold the same gradients, so the shards alone cover every element once.
  engine.groups().shards.all_reduce(squares, "gradient norm").wait();
  return squares[0].sqrt().to(at::kFloat);
}

at::Tensor clip_gradients(const Engine& engine, double max_norm) {
  at::Tensor norm = gradient_norm(engine);
  const at::Tensor factor = (max_norm / (norm + 1e-6)).clamp_max(1);
  for (const ShardedParameter* parameter : engine.parameters()) {
    const at::Tensor gradient = parameter->gradient();
    if (gradient.defined()) gradient.mul_(factor.to(gradient.device()));
  }
  return norm;
}

}  // namespace shardwright
