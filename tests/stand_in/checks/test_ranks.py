"""One rank of PyTorch's own ProcessGroupNCCL and FSDP2. torchrun starts it."""

import copy
import os
import sys
import traceback
from itertools import chain
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from mistakes import faults, raises
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
VOCABULARY, WIDTH, HEADS = 97, 64, 4


@pytest.fixture(scope="module", autouse=True)
def process_group():
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    yield
    dist.destroy_process_group()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(WIDTH, eps=1e-6), nn.LayerNorm(WIDTH)])
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(self.norms[1](x))


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def train(dtype, steps, tolerance=None):
    """Trains on the CPU with the whole batch, and on "cuda" with FSDP2. Compares only at the end,
    because reading a result makes the host wait, and that would hide races between steps."""
    torch.manual_seed(0)
    blocks = [Block() for _ in range(3)]
    whole = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    sharded = copy.deepcopy(whole).cuda()
    for module in (*sharded[1:-1], sharded):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    tokens = torch.randint(VOCABULARY, (2 * SIZE, 17))
    records = []
    for model, batch in ((whole, tokens), (sharded, tokens.chunk(SIZE)[RANK].cuda())):
        optimizer, gradients, losses = (
            torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4),
            [],
            [],
        )
        for _ in range(steps):
            losses.append(loss_of(model, batch))
            losses[-1].backward()
            gradients.append([p.grad.clone() for p in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()
        records.append((gradients, torch.stack(losses).detach()))
    if tolerance is None:
        return torch.cuda.synchronize()
    (expected, expected_losses), (gradients, losses) = records
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    assert_close(losses.cpu(), expected_losses, atol=0, rtol=tolerance)
    pairs = list(zip(chain(*gradients), chain(*expected), strict=True))
    errors = torch.stack(
        [(ours.full_tensor().cpu() - theirs).norm() / theirs.norm() for ours, theirs in pairs]
    )
    assert errors.max() < tolerance, errors


def test_collectives():
    def ours(rank=RANK):
        return torch.arange(2.0 * SIZE, device="cuda") + 10 * rank

    everyone = torch.stack([ours(rank) for rank in range(SIZE)])
    total, first, gathered, part, got = ours().bfloat16(), ours(), everyone * 0, ours()[:2], ours()
    dist.all_reduce(total)
    dist.broadcast(first, SIZE - 1)
    dist.all_gather_into_tensor(gathered, ours())
    dist.reduce_scatter_tensor(part, ours())
    ring = [
        dist.P2POp(dist.irecv, got, (RANK - 1) % SIZE),
        dist.P2POp(dist.isend, ours(), (RANK + 1) % SIZE),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    expected = (
        everyone.sum(0),
        everyone[-1],
        everyone,
        everyone.sum(0).chunk(SIZE)[RANK],
        everyone[RANK - 1],
    )
    assert_close((total.float(), first, gathered, part, got), expected)
    dist.barrier(dist.new_group(list(range(SIZE))))


@pytest.mark.faults(1)
def test_collective_without_wait_is_reported():
    x = torch.ones(4, device="cuda")
    work = dist.all_reduce(x, async_op=True)
    x.sum()
    work.wait()


def test_fsdp2_fp32_equals_cpu_without_races():
    train(torch.float32, 4, 1e-4)


def test_fsdp2_bf16_is_near_cpu_without_races():
    train(torch.bfloat16, 4, 5e-2)


@pytest.mark.faults(None)
def test_fsdp2_without_one_of_its_waits_is_reported():
    sites, real = set(), torch.cuda.Stream.wait_event

    def races_without(skipped):
        def wait_event(stream, event):
            frame = next(
                f
                for f, _ in traceback.walk_stack(sys._getframe())
                if "_fully_shard" in f.f_code.co_filename
            )
            site = f"{frame.f_code.co_name}:{frame.f_lineno}"
            sites.add(site)
            if site != skipped:
                real(stream, event)

        before = faults()
        with mock.patch.object(torch.cuda.Stream, "wait_event", wait_event):
            train(torch.float32, 2)
        return faults() - before

    assert races_without(None) == 0
    assert any([races_without(site) for site in sorted(sites)])  # noqa: C419  (ranks stay in step)


def test_collective_in_a_graph():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(x, async_op=True).wait()
    graph.replay()
    graph.replay()
    assert x.tolist() == [SIZE**2] * 4


def test_mismatched_collectives_are_reported():
    raises("but rank", lambda: dist.all_reduce(torch.ones(1 + RANK, device="cuda")))
