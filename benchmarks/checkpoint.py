"""Saving and loading beside torch.distributed.checkpoint, and beside the disk's own time.

    python benchmarks/checkpoint.py --folder /path/on/the/disk

The state has the shapes of SmolLM2-135M: fp32 weights and two moments, 1.6 GB. Each time is that
of the slowest rank, repeats are interleaved, and the first round is a warm-up.

    disk    one file for each rank, written and synced
    save    a blocking save, until it is committed
    stall   a background save, until training could go on
    load    from the page cache; ours checks its checksums
"""

import argparse
import json
import math
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardwright._C import DeviceMesh
from shardwright._C.checkpoint import Checkpointer, Metadata, Piece

ROLES = ("weight", "exp_avg", "exp_avg_sq")
Shapes = dict[str, tuple[int, ...]]


def smollm2_units(layers: int) -> list[Shapes]:
    hidden, inner, kv = 576, 1536, 192
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    root: Shapes = {"model.embed_tokens.weight": (49152, hidden), "model.norm.weight": (hidden,)}
    blocks = [{f"model.layers.{i}.{n}.weight": s for n, s in layer.items()} for i in range(layers)]
    return [root, *blocks]


class State:
    """One rank's shards, as our pieces and as DTensors."""

    def __init__(self, units: list[Shapes]) -> None:
        self.mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.buffers: list[torch.Tensor] = []
        self.pieces: list[Piece] = []
        self.dtensors: dict[str, DTensor] = {}
        for unit in units:
            self.add_unit(unit)

    def add_unit(self, unit: Shapes) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        most = {name: -(-shape[0] // ranks) for name, shape in unit.items()}
        sizes = [most[name] * math.prod(shape[1:]) for name, shape in unit.items()]
        flats = [torch.rand(sum(sizes)) for _ in ROLES]
        self.buffers += flats
        for (name, shape), *slots in zip(
            unit.items(), *(f.split(sizes) for f in flats), strict=True
        ):
            begin, end = (min(shape[0], most[name] * r) for r in (rank, rank + 1))
            shards = [slot.view(-1, *shape[1:])[: end - begin] for slot in slots]
            self.pieces.append(
                Piece(name, *shards, torch.tensor(1), shape=shape, rows=(begin, end))
            )
            whole = torch.empty(shape, device="meta")
            for role, shard in zip(ROLES, shards, strict=True):
                # FSDP2 gives each shard its own storage; a view would cost PyTorch an extra copy.
                self.dtensors[f"{role}.{name}"] = DTensor.from_local(
                    shard.clone(), self.mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
                )


class Clock:
    def __init__(self) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)

    def measure(self, name: str, action: Callable[[], object], finish: Callable[[], object] = int):
        """Times `action`. `finish` runs before the ranks next meet, and is not timed."""
        dist.barrier()
        start = time.perf_counter()
        action()
        seconds = torch.tensor(time.perf_counter() - start)
        finish()
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        self.times[name].append(seconds.item())


def write_plainly(path: Path, buffers: list[torch.Tensor]) -> None:
    path.mkdir(parents=True, exist_ok=True)
    with (path / str(dist.get_rank())).open("wb") as file:
        for buffer in buffers:
            file.write(buffer.numpy().data)
        file.flush()
        os.fsync(file.fileno())


def run_rank(rank: int, arguments: argparse.Namespace, folder: Path) -> None:
    ranks, path = arguments.nproc, folder / "checkpoint"
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    state, clock, metadata = State(smollm2_units(arguments.layers)), Clock(), Metadata(1, "adamw")
    mesh = DeviceMesh(rank, ranks, torch.device("cpu"), store, [("shards", ranks)])
    options = {"layout": arguments.optimizer_layout, "require_finite": True}
    blocking, background = (Checkpointer(mesh, background=on, **options) for on in (False, True))
    futures = []

    def disk() -> None:
        clock.measure("disk", lambda: write_plainly(path, state.buffers))

    def our_save_and_load() -> None:
        clock.measure("save", lambda: blocking.save(path, state.pieces, metadata))
        clock.measure("load", lambda: blocking.load(path, state.pieces))

    def their_save_and_load() -> None:
        clock.measure("dcp_save", lambda: dcp.save(state.dtensors, checkpoint_id=path))
        clock.measure("dcp_load", lambda: dcp.load(state.dtensors, checkpoint_id=path))

    def our_stall() -> None:
        clock.measure(
            "stall", lambda: background.save(path, state.pieces, metadata), background.wait
        )

    def their_stall() -> None:
        clock.measure(
            "dcp_stall",
            lambda: futures.append(dcp.async_save(state.dtensors, checkpoint_id=path)),
            lambda: futures.pop().result(),
        )

    trials = [disk, our_save_and_load, their_save_and_load, our_stall, their_stall]
    for _ in range(1 + arguments.repeats):
        for trial in trials:
            trial()
            if rank == 0:
                shutil.rmtree(path)
                os.sync()
        trials.append(trials.pop(0))
    if rank == 0:
        report(clock.times, ranks * sum(buffer.nbytes for buffer in state.buffers), ranks)
    dist.destroy_process_group()


def report(times: dict[str, list[float]], nbytes: int, ranks: int) -> None:
    median = {name: statistics.median(values[1:]) for name, values in times.items()}
    print(f"{nbytes / 1e9:.2f} GB on {ranks} ranks, torch {torch.__version__}")
    print(f"{'seconds':<12}{'median':>8}{'least':>8}{'most':>8}{'warm-up':>9}")
    for name, (first, *rest) in times.items():
        print(f"{name:<12}{median[name]:8.3f}{min(rest):8.3f}{max(rest):8.3f}{first:9.3f}")
    pairs = [("save", "disk"), ("save", "dcp_save"), ("stall", "dcp_stall"), ("load", "dcp_load")]
    print(json.dumps({f"{a}/{b}": round(median[a] / median[b], 3) for a, b in pairs}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--optimizer-layout", default="dp_reshardable")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        torch.multiprocessing.spawn(run_rank, (arguments, Path(folder)), arguments.nproc)


if __name__ == "__main__":
    main()
