// Shards an ordinary libtorch module and fits it to a curve, on any number of ranks:
//
//   torchrun --standalone --nproc-per-node 2 --no-python ./regression [CHECKPOINT_FOLDER]

#include <shardwright/checkpoint/checkpointer.h>
#include <shardwright/checkpoint/engine_pieces.h>
#include <shardwright/optim/adamw.h>
#include <shardwright/shard/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace sw = shardwright;

constexpr int64_t kInputs = 4;
constexpr int64_t kWidth = 32;
constexpr int64_t kBatch = 96;
constexpr int64_t kSteps = 200;

struct Block : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return x + down(at::gelu(up(x))); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 2 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(2 * kWidth, kWidth));
};

struct Net : torch::nn::Module {
  Net() {
    for (int i = 0; i < 3; ++i) blocks->push_back(std::make_shared<Block>());
  }

  at::Tensor forward(const at::Tensor& inputs) {
    at::Tensor x = first(inputs);
    for (const auto& block : *blocks) x = sw::call(block->as<Block>(), x);  // not block->forward(x)
    return last(x).squeeze(1);
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(kInputs, kWidth));
  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
  torch::nn::Linear last = register_module("last", torch::nn::Linear(kWidth, 1));
};

int main(int argc, char** argv) try {
  const sw::DeviceMesh mesh(sw::World::join(at::hasCUDA() ? at::kCUDA : at::kCPU));
  at::manual_seed(0);
  const auto net = std::make_shared<Net>();
  // Gradients are summed over ranks, as each rank's loss is its share of the batch's mean.
  sw::ShardedModule sharded(net, mesh, {.gradient_scale = 1});
  sw::AdamW optimizer(sharded.engine(), {.lr = 3e-3});

  for (int64_t step = 1; step <= kSteps; ++step) {
    const at::Tensor x =
        at::randn({kBatch, kInputs}).tensor_split(mesh.size())[mesh.rank()].to(mesh.device());
    const at::Tensor loss = (sw::call(net, x) - x.sin().sum(1)).square().sum() / kBatch;
    loss.backward();
    optimizer.step(/*max_norm=*/1.0);
    sharded.engine().zero_grad();

    if (step != 1 && step % 50 != 0) continue;
    const at::Tensor total = loss.detach().view(1);
    mesh.group().all_reduce(total, "sum the loss").wait();
    if (mesh.rank() == 0) std::cout << "step " << step << " loss " << total.item<float>() << '\n';
  }

  if (argc > 1) {
    sw::checkpoint::Checkpointer checkpointer(mesh);
    checkpointer.save(argv[1], {sw::checkpoint::pieces_of(sharded.engine(), &optimizer),
                                {.step = kSteps, .optimizer = "adamw"}});
    checkpointer.wait();
  }
  mesh.host_group().barrier();
} catch (const std::exception& error) {
  std::cerr << sw::message_of(error) << '\n';
  return 1;
}
