// A user's torch::nn::Module, sharded, against the same module under torch::optim.

#include "shardwright/shard/module.h"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include "shardwright/optim/adamw.h"
#include "support/expect.h"
#include "support/ranks.h"

namespace shardwright::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Block : torch::nn::Module {
  Block() : linear(register_module("linear", torch::nn::Linear(5, 5))) {}
  std::pair<at::Tensor, at::Tensor> forward(const at::Tensor& x) {
    const at::Tensor y = call(linear, x);
    return {x + y.tanh(), y.square().mean()};
  }
  torch::nn::Linear linear;
};

struct Net : torch::nn::Module {
  Net() : blocks(register_module("blocks", torch::nn::ModuleList())) {
    at::manual_seed(1);
    for (int i = 0; i < 3; ++i) blocks->push_back(std::make_shared<Block>());
    blocks->push_back(blocks[1]);  // shared, so its weights belong to the root
    scale = register_parameter("scale", at::full({}, 0.5));
  }
  at::Tensor forward(at::Tensor x) {
    at::Tensor penalty = x.new_zeros({});
    for (const auto& block : *blocks) {
      const auto [next, extra] = call(block->as<Block>(), x);
      x = next;
      penalty = penalty + extra;
    }
    return (x * scale).square().mean() + penalty;
  }
  torch::nn::ModuleList blocks;
  at::Tensor scale;
};

std::vector<std::string> unit_names(const WrapPolicy& policy) {
  ShardedModule sharded(std::make_shared<Net>(), flat_mesh(), {}, policy);
  std::vector<std::string> names;
  for (const Unit* unit : sharded.engine().units()) names.push_back(unit->name());
  return names;
}

TEST(ShardedModule, WrapsTheRepeatedBlocksOrTheNamedClasses) {
  EXPECT_THAT(unit_names({}), ElementsAre("blocks.0", "blocks.2", "root"));
  EXPECT_THAT(unit_names({{"Linear"}}), ElementsAre("blocks.0.linear", "blocks.2.linear", "root"));
  EXPECT_THAT(error_of([] { unit_names({{"Blok"}}); }),
              HasSubstr("no module is a Blok. Choose from Block, Linear"));
}

TEST(ShardedModule, TrainsAsTheModuleDoesUnderTorchsAdamW) {
  for (const WrapPolicy& policy : {WrapPolicy{}, WrapPolicy{{"Block", "torch::nn::Linear"}}}) {
    const auto plain = std::make_shared<Net>();
    std::vector<at::Tensor> distinct = plain->parameters();
    distinct.resize(distinct.size() - 2);  // libtorch lists the shared block twice
    torch::optim::AdamW reference(distinct, torch::optim::AdamWOptions(0.01).weight_decay(0.1));
    const auto net = std::make_shared<Net>();
    ShardedModule sharded(net, flat_mesh(), {}, policy);
    AdamW optimizer(sharded.engine(), {.lr = 0.01, .weight_decay = 0.1});

    for (int step = 0; step < 3; ++step) {
      const at::Tensor batch = at::randn({world().size, 4, 5});
      call(plain, batch).backward();
      reference.step();
      reference.zero_grad();
      call(net, batch[world().rank].to(world().device)).backward();
      optimizer.step();
      sharded.engine().zero_grad();
    }
    for (const ShardedParameter* parameter : sharded.engine().parameters()) {
      EXPECT_TRUE(close(sharded.engine().gather_weight(*parameter),
                        plain->named_parameters()[parameter->name()]));
    }
  }
}

TEST(Manual, TheExampleTakesAStep) {
  namespace sw = shardwright;
  const World& world = testing::world();
  const auto net = std::make_shared<Net>();
  const at::Tensor batch = at::ones({2, 5}, at::device(world.device).dtype(at::kBFloat16));
#include "manual/cpp.inc"
  for (const ShardedParameter* parameter : sharded.engine().parameters()) {
    EXPECT_EQ(optimizer.state(*parameter)->step.item<int64_t>(), 1);
  }
}

TEST(Manual, TheExampleThatRequiresSharpStopsWithoutIt) {
  const auto example = [&world = testing::world()] {
#include "manual/sharp.inc"
  };
  EXPECT_THAT(error_of(example), HasSubstr("SHARP"));
}

}  // namespace
}  // namespace shardwright::testing
