"""AdamW, clipping and the mesh."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from twin import Stack, Twin, assert_close, batch, plain_loss, shard, shard_blocks

import shardwright
from rank_pool import DEVICE, on_ranks
from shardwright.errors import InputError, UnsupportedError


@on_ranks(2, 3, 4)
def test_adamw_with_groups_a_schedule_and_clipping_matches_pytorchs():
    twin = Twin(Stack())
    runs = []
    for library, model in ((shardwright, twin.model), (torch, twin.copy)):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        biases = [p for p in model.parameters() if p.ndim == 1]
        groups = [{"params": matrices}, {"params": biases, "weight_decay": 0, "eps": 1e-3}]
        optimizer = library.optim.AdamW(groups, lr=0.01, weight_decay=0.3)
        runs.append((optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 10)))
    for _ in range(6):
        twin.backward()
        assert_close(
            shardwright.clip_grad_norm_(twin.model.parameters(), 0.5),
            nn.utils.clip_grad_norm_(twin.copy.parameters(), 0.5),
        )
        for optimizer, schedule in runs:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    twin.assert_same_weights()


OVER_LISTS = {
    "ours": lambda each: shardwright.optim.AdamW(each, lr=0.1, eps=1e-3),
    "foreach": lambda each: torch.optim.SGD(each, lr=0.1, weight_decay=0.1, foreach=True),
    "fused": lambda each: torch.optim.AdamW(each, lr=0.1, eps=1e-3, fused=True),
    "foreach with state": lambda each: torch.optim.AdamW(each, foreach=True),
}


@pytest.mark.parametrize("kind", OVER_LISTS)
@pytest.mark.parametrize("order", [1, -1], ids=["whole first", "sharded first"])
@on_ranks(2)
def test_a_list_of_sharded_and_whole_parameters_is_all_updated_or_refused(kind, order):
    def apply(model):
        shard(*model.blocks)
        replicate(model)

    twin = Twin(Stack(), apply)
    twin.backward()
    ours, theirs = (
        OVER_LISTS[kind](list(m.parameters())[::order]) for m in (twin.model, twin.copy)
    )
    if kind == "foreach with state":  # its moments are plain DTensors
        with pytest.raises(RuntimeError, match=r"got mixed torch\.Tensor and DTensor"):
            ours.step()
        return
    ours.step()
    theirs.step()
    twin.assert_same_weights()
    norms = (nn.utils.get_total_norm(m.parameters(), foreach=True) for m in (twin.model, twin.copy))
    assert_close(*norms)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@on_ranks(2)
def test_the_next_forward_waits_for_an_update_on_another_stream():
    twin = Twin(Stack())
    twin.backward()
    x, side = batch(0), torch.cuda.Stream()
    torch.optim.SGD(twin.copy.parameters(), lr=0.1).step()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.optim.SGD(twin.model.parameters(), lr=0.1).step()
    twin.model.set_post_optim_event(side.record_event())
    assert_close(twin.model(x), twin.copy(x))


def test_adamw_takes_plain_parameters_and_a_closure():
    results = []
    for library in (shardwright, torch):
        weight = nn.Parameter(torch.arange(6.0).view(2, 3))
        optimizer = library.optim.AdamW([weight], lr=torch.tensor(0.1))

        def closure(weight=weight):
            loss = weight.sin().sum()
            loss.backward()
            return loss

        results.append(([optimizer.step(closure) for _ in range(3)], weight))
    torch.testing.assert_close(*results)


def test_options_that_would_change_the_result_are_refused():
    weight = nn.Parameter(torch.zeros(1))
    with pytest.raises(UnsupportedError, match="amsgrad"):
        shardwright.optim.AdamW([weight], amsgrad=True)
    with pytest.raises(UnsupportedError, match="2-norm"):
        shardwright.clip_grad_norm_([weight], 1, norm_type="inf")


@on_ranks(2)
def test_clipping_counts_plain_gradients_once_and_can_refuse_an_infinity():
    twin = Twin(Stack())
    twin.backward()
    for model in (twin.model, twin.copy):
        model.plain = nn.Parameter(torch.zeros(2, device=DEVICE))
        model.plain.grad = torch.full_like(model.plain, 3)
    expected = nn.utils.clip_grad_norm_(twin.copy.parameters(), 1)
    assert_close(shardwright.clip_grad_norm_(twin.model.parameters(), 1), expected)
    twin.assert_same_gradients()
    if dist.get_rank() == 1:
        twin.model.first.bias.grad.to_local()[0] = torch.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        shardwright.clip_grad_norm_(twin.model.parameters(), 1, error_if_nonfinite=True)


@on_ranks(4)
def test_the_mesh_knows_its_dimensions_and_gathers_objects():
    rank = dist.get_rank()
    mesh = shardwright.DeviceMesh({"shards": -1, "replicas": 2}, device=DEVICE)
    assert mesh.shape == (2, 2) and mesh.size() == 4
    assert mesh.has_dim("replicas") and not mesh.has_dim("context")
    assert not shardwright.DeviceMesh([2, 2]).has_dim("replicas")
    assert mesh.coordinate("replicas") == mesh.to_torch().get_local_rank("replicas") == rank % 2
    everyones = [{"rank": "x" * n} for n in range(4)]
    assert mesh.gather_object(everyones[rank], root=1) == (everyones if rank == 1 else None)
    assert mesh.all_gather_object(rank, dim="shards") == [rank % 2, rank % 2 + 2]
    with pytest.raises(InputError, match="does not fit 4 ranks"):
        shardwright.DeviceMesh({"replicas": 3, "shards": -1})
    Twin(Stack(), mesh=mesh).assert_same_training()


@on_ranks(4)
def test_objects_travel_on_any_group_beside_a_megatron_that_is_not_initialised():
    parallel_state = pytest.importorskip("megatron.core.parallel_state")
    assert not parallel_state.is_initialized()
    rank = dist.get_rank()
    named = shardwright.DeviceMesh({"replicas": 2, "shards": 1, "context": 2}, device=DEVICE)
    for mesh in (named, shardwright.DeviceMesh([2, 1, 2], device=DEVICE)):
        pair = ["x" * 1000 * peer for peer in (rank % 2, rank % 2 + 2)]
        mine = pair[rank // 2]
        assert mesh.gather_object(mine, dim=0) == (pair if rank < 2 else None)
        assert mesh.broadcast_object(mine, root=1, dim=(0, 1)) == pair[1]
        assert mesh.broadcast_object(mine, dim=1) == mine
        assert mesh.broadcast_object(rank, root=3) == 3
    assert named.all_gather_object(rank, dim=("context", "replicas")) == [0, 1, 2, 3]


@pytest.mark.parametrize("wait", ["forward", "backward", "unshard", "gather_object"])
@on_ranks(2)
def test_other_threads_run_while_a_rank_waits(wait):
    """Rank 1 arrives only when a Python thread of rank 0, started just before its wait, says so."""
    mesh = shardwright.DeviceMesh()
    model = shard_blocks(Stack())
    loss = plain_loss(model, 0)
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 0:
        threading.Timer(0.1, store.set, (wait, "")).start()
    else:
        store.wait([wait])
    {
        "forward": lambda: plain_loss(model, 0),
        "backward": loss.backward,
        "unshard": model.blocks[0].unshard,
        "gather_object": lambda: mesh.all_gather_object(None),
    }[wait]()
    assert store.check([wait])
