"""Host time that sharding adds to each unit of a step, for FSDP2 and for Shardwright.

One process poses as a rank of a fake group, so nothing is sent. The blocks have a Llama layer's
nine parameters and are so small that the device's time does not count. The unsharded model's time
is subtracted; the fake back end's own copies, which stand in for a collective's launch, are not.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright

WIDTH = 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(7))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for layer in (*self.norms, *self.linears):
            y = layer(y)
        return x + y


def make_step(fully_shard: Callable | None, options: argparse.Namespace) -> Callable[[], float]:
    model = nn.Sequential(*(Block() for _ in range(options.units))).to(options.device)
    if fully_shard is not None:
        mesh = init_device_mesh(options.device, (options.ranks,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    parameters = list(model.parameters())
    x = torch.ones(1, WIDTH, device=options.device)

    def step() -> float:
        torch.get_device_module(options.device).synchronize()
        start = time.perf_counter()
        model(x).sum().backward()
        for parameter in parameters:
            parameter.grad = None
        return time.perf_counter() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--units", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=options.ranks, store=FakeStore())

    peers = {"plain": None, "fsdp2": torch_fsdp.fully_shard, "shardwright": shardwright.fully_shard}
    steps = {name: make_step(fully_shard, options) for name, fully_shard in peers.items()}
    warm_up = 3
    rounds = [
        {name: step() for name, step in steps.items()} for _ in range(warm_up + options.repeats)
    ][warm_up:]
    added = {
        name: statistics.median(times[name] - times["plain"] for times in rounds) / options.units
        for name in ("fsdp2", "shardwright")
    }
    result = {f"{name}_us_per_unit": round(seconds * 1e6) for name, seconds in added.items()}
    print(json.dumps(result | {"ratio": round(added["shardwright"] / added["fsdp2"], 3)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
