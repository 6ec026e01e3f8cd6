"""What programs do to a model besides calling it, each against an unsharded copy."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from twin import (
    WIDTH,
    Block,
    Stack,
    Twin,
    assert_close,
    batch,
    engine_of,
    loss_of,
    plain_loss,
    shard,
    shard_blocks,
    whole,
)

from rank_pool import DEVICE, on_ranks
from shardwright.errors import InputError


class Tail(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 7)

    def forward(self, x, finish=lambda model, hidden: hidden):
        for block in self.blocks:
            x = block(x)
        return finish(self, self.norm(x))


class FusedHead(torch.autograd.Function):
    """Finds the gradients in forward, as fused losses do."""

    @staticmethod
    def forward(context, hidden, weight):
        logits, of_weight = hidden @ weight.T, torch.zeros_like(weight)
        of_weight += logits.T @ hidden
        context.save_for_backward(logits @ weight, of_weight)
        return logits.square().sum() / 2

    @staticmethod
    def backward(context, gradient):
        return tuple(gradient * saved for saved in context.saved_tensors)


def gathered(weight):
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


READS = {
    "linear": lambda m, h: F.linear(h, m.head.weight, m.head.bias),
    "transposed": lambda m, h: h @ m.head.weight.float().T,
    "full_tensor": lambda m, h: h @ gathered(m.head.weight).T,
    "derived full_tensor": lambda m, h: h @ gathered(m.head.weight.t() * 2),
    "rows": lambda m, h: h * m.head.weight[h.argmax(1)],
    "call": lambda m, h: m.head(h),
    "recomputed": lambda m, h: checkpoint(lambda h: h @ m.head.weight.T, h, use_reentrant=False),
    "custom function": lambda m, h: FusedHead.apply(h, m.head.weight) / 10,
    "penalty": lambda m, h: h.sin().mean() + sum(p.square().sum() for p in m.parameters()) / 10,
    "weighted penalty": lambda m, h: h.detach().sin().mean().exp() * m.head.weight.square().sum(),
    "weighted norm": lambda m, h: h.detach().cos().mean() * m.head.weight.square().sum().sqrt(),
}
TAILS = {
    "kept list": lambda m: shard([m.norm, m.head], reshard_after_forward=False),
    "list": lambda m: shard([m.norm, m.head]),
    "own unit": lambda m: shard(m.head),
    "root": lambda m: None,
}


def shard_tail(model, tail):
    shard(*model.blocks)
    TAILS[tail](model)
    shard(model)


@pytest.mark.parametrize("read", READS)
@on_ranks(2, slow=[4])
def test_a_weight_may_be_read_outside_its_modules_call(read):
    def inside(model, rank):
        return model(batch(rank), READS[read]).square().mean()

    def after(model, rank):
        return READS[read](model, model(batch(rank))).square().mean()

    def before(model, rank):
        return READS[read](model, batch(rank)).mean() * plain_loss(model, rank)

    for tail in TAILS:
        for loss in (inside, after, before):
            twin = Twin(Tail(), shard_tail, tail=tail)
            twin.assert_same_training(lambda model, rank, loss=loss: loss(model, rank).log1p())


@on_ranks(2)
def test_a_kept_unit_is_whole_until_the_root_returns_and_is_gathered_once():
    model = Tail()
    shard_tail(model, "kept list")
    steps = []
    engine_of(model).set_tracer(steps.append)

    def finish(model, hidden):
        assert type(model.head.weight) is nn.Parameter
        return hidden @ model.head.weight.T

    model(batch(0), finish).sum().backward()
    assert sum(step.startswith("gather norm") for step in steps) == 1
    with torch.no_grad():
        model(batch(0), finish)
    assert isinstance(model.head.weight, DTensor)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks(2)
def test_a_weight_may_be_read_with_no_gradient(mode):
    twin = Twin(Tail(), shard_tail, tail="root")
    for name, read in READS.items():
        with mode():
            if (name, mode) == ("custom function", torch.inference_mode):
                with pytest.raises(InputError, match=r"head\.weight is sharded"):
                    read(twin.model, batch(0))
                continue
            ours, theirs = (read(m, m(batch(dist.get_rank()))) for m in (twin.model, twin.copy))
            assert_close(ours, theirs)


@on_ranks(2)
def test_a_weight_read_outside_follows_its_units_precision_offload_and_divide_factor():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = shard(nn.Linear(2, 3, bias=False), mp_policy=policy, offload_policy=CPUOffloadPolicy())
    model.set_gradient_divide_factor(4)
    x = torch.full((1, 2), dist.get_rank() + 1, dtype=torch.bfloat16, device=DEVICE)
    y = x @ model.weight.T
    assert y.dtype == torch.bfloat16
    (y + model(x)).sum().backward()
    assert_close(model.weight.grad, torch.full((3, 2), 2 * (1 + 2) / 4))


@on_ranks(2)
def test_blocks_may_be_frozen_for_a_pass_between_forward_and_backward():
    def loss(model, rank):
        policy = model(batch(rank))
        model.blocks.requires_grad_(False)
        with torch.no_grad():
            reference = model(batch(rank + 1))
        model.blocks.requires_grad_(True)
        return (policy - reference).square().mean()

    Twin(Stack()).assert_same_training(loss)


@on_ranks(2)
def test_requires_grad_may_change_in_the_middle_of_a_call():
    def run(stack, x):
        stack.first.requires_grad_(True)
        x = stack.first(x)
        stack.blocks[0].requires_grad_(False)
        x = stack.blocks[0](x)
        stack.blocks[0].requires_grad_(True)
        return stack.blocks[0](x)

    model = Stack(1)
    model.first.requires_grad_(False)
    twin = Twin(model)
    twin.assert_same_training(loss_of(run))
    assert twin.model.first.weight.requires_grad


@on_ranks(2)
def test_both_forms_of_a_kept_parameter_have_one_requires_grad():
    def run(stack, x):
        block = stack.blocks[0]
        before = block.up.weight
        x = block(x)
        after = block.up.weight
        for one, other in ((before, after), (after, before)):
            one.requires_grad_(False)
            assert not other.requires_grad
            other.requires_grad = True
            assert one.requires_grad
        return block(x)

    Twin(Stack(1), reshard_after_forward=False).assert_same_training(loss_of(run))


def with_all_outputs(stack, x):
    hidden = [stack.first(x)]
    for block in stack.blocks:
        hidden.append(block(hidden[-1]))
    logits = stack.first(hidden[-1])
    return logits.square().mean(), logits, *hidden


@on_ranks(2)
def test_an_output_beside_the_loss_has_its_gradient():
    def gradients(model):
        loss, *outputs = model(batch(dist.get_rank()), with_all_outputs)
        asked = torch.autograd.grad(loss, outputs, retain_graph=True)
        hooked = []
        for output in outputs:
            output.retain_grad()
            output.register_hook(hooked.append)
        loss.backward()
        return [*asked, *hooked, *(output.grad for output in outputs)]

    twin = Twin(Stack())
    for ours, theirs in zip(gradients(twin.model), gradients(twin.copy), strict=True):
        assert_close(ours, theirs)


@on_ranks(2, 3)
def test_each_rank_may_use_another_output():
    for first in range(6):

        def loss(model, rank, first=first):
            losses = [
                model(batch(rank + n), with_all_outputs)[(first + 2 * rank + n) % 6] for n in (0, 1)
            ]
            return sum(one.square().mean() for one in losses)

        Twin(Stack()).assert_same_training(loss)


@on_ranks(2)
def test_a_hook_on_a_parameter_changes_its_gradient():
    mask = torch.eye(WIDTH, device=DEVICE)

    def add_hook_and_shard(model):
        handles.append(model.first.weight.register_hook(lambda gradient: gradient * mask))
        shard_blocks(model)

    handles = []
    twin = Twin(Stack(), add_hook_and_shard)
    handles.append(twin.copy.first.weight.register_hook(lambda gradient: gradient * mask))
    twin.assert_same_training()
    for model in (twin.model, twin.copy):
        handles.append(model.blocks[1].up.bias.register_hook(lambda gradient: gradient * 3))
    twin.assert_same_training()
    for handle in handles:
        handle.remove()
    twin.assert_same_training()


@on_ranks(2)
def test_weights_may_be_swapped_through_data():
    twin = Twin(Stack())
    twin.assert_same_training()
    kept = {p: p.data for model in (twin.model, twin.copy) for p in model.parameters()}
    before = whole(twin.model.first.weight)
    for parameter in kept:
        parameter.data = parameter.data / 2
    twin.assert_same_training()
    for parameter, data in kept.items():
        parameter.data = data
    assert torch.equal(whole(twin.model.first.weight), before)
    twin.assert_same_training()


@on_ranks(2)
def test_what_would_be_lost_or_missed_names_the_parameter():
    model = shard_blocks(Stack())
    weight = model.blocks[1].up.weight
    with pytest.raises(InputError, match=r"blocks\.1\.up\.weight is sharded.*autograd\.grad"):
        torch.autograd.grad(plain_loss(model, 0), [weight], allow_unused=True)
    with pytest.raises(InputError, match=r"blocks\.1\.up\.weight is sharded.*backward\(\)"):
        plain_loss(model, 0).backward(inputs=[weight])
    ones = torch.ones(weight.shape, device=DEVICE)
    for change in (lambda: weight.detach().copy_(ones), lambda: setattr(weight, "data", ones)):
        with pytest.raises(InputError, match=r"blocks\.1\.up\.weight.*distribute_tensor"):
            change()

    table = shard(nn.Embedding(4, 3, max_norm=0.1))
    with pytest.raises(InputError, match="weight was changed in place while it was gathered"):
        table(torch.tensor([dist.get_rank()], device=DEVICE))


@on_ranks(2)
def test_a_sharded_parameter_is_saved_as_pytorchs_dtensor_and_can_be_copied():
    twin = Twin(Stack())
    file = io.BytesIO()
    torch.save([twin.model.state_dict(), twin.model.first.weight], file)
    assert b"shardwright" not in file.getvalue()
    file.seek(0)
    state, weight = torch.load(file, weights_only=True)
    assert type(weight) is type(state["first.weight"]) is DTensor
    assert_close(weight, twin.copy.first.weight)

    for model in (twin.model, twin.copy):
        model.second = copy.deepcopy(model.first)
    twin.assert_same_training(loss_of(lambda stack, x: stack.second(stack.first(x).tanh())))


def add_layers(twin, seed):
    for model in (twin.model, twin.copy):
        torch.manual_seed(seed)
        model.late = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)).to(DEVICE)


@on_ranks(2, 4)
def test_parameters_added_after_sharding_get_the_mean_gradient():
    def loss(model, rank):
        return model(batch(rank), lambda m, x: m.late[rank % 2](m.blocks[0](x))).square().mean()

    twin = Twin(Stack())
    twin.assert_same_training()
    add_layers(twin, seed=0)
    twin.assert_same_training(loss)
    for sync in (True, False, True):
        twin.model.set_requires_gradient_sync(sync)
        twin.backward(loss)
    twin.assert_same_gradients()

    add_layers(twin, seed=dist.get_rank())
    with pytest.raises(InputError, match=r"late\.0\.bias was added after fully_shard, and differs"):
        plain_loss(twin.model, 0)


@on_ranks(2)
def test_ignored_parameters_are_not_averaged():
    model = Stack()
    shard_blocks(model, ignored_params={model.first.bias})
    model.first.to(DEVICE)
    model(batch(0), lambda m, x: m.first(x) * (dist.get_rank() + 1)).sum().backward()
    assert_close(model.first.bias.grad, torch.full((WIDTH,), 3.0 * (dist.get_rank() + 1)))
