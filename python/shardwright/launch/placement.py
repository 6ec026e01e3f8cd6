"""Decides where a job's ranks run."""

import os
from dataclasses import dataclass, replace
from typing import Any

from shardwright.errors import InputError
from shardwright.launch import slurm
from shardwright.launch.torch_log import quiet_torch
from shardwright.settings import Settings
from shardwright.settings.devices import choose_device

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_DEFAULT_PORT = 29400  # torchrun's


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Placement:
    """The default is one rank on the CPU."""

    device: str = "cpu"
    nproc: int = 1
    nnodes: int = 1
    """The fewest hosts that the job runs on."""
    max_nnodes: int = 1
    node_rank: int | None = None
    endpoint: Endpoint | None = None
    """Where the hosts meet. None for a job that has only this one."""
    timeout: float = 600.0
    max_restarts: int = 0
    shares_gpus: bool = False
    outer_ranks: int | None = None
    """The size of the job, if torchrun or srun started this command as one of its ranks."""
    first_local_rank: int = 0
    expands_segments: bool = False
    """Whether torch's allocator may grow its segments, so that changing sizes waste no memory."""

    @property
    def ranks(self) -> int:
        """The fewest that the job runs on."""
        return self.outer_ranks or self.nproc * self.nnodes

    def for_job(self) -> dict[str, Any]:
        return {"timeout": self.timeout, "shares_gpus": self.shares_gpus}


def place(settings: Settings, machine: dict[str, Any]) -> Placement:
    quiet_torch()
    device = choose_device(settings.device, machine)
    fewest, most = settings.host_range
    outer = _outer_ranks() if settings.nproc is None and most == 1 else None
    nproc = settings.nproc or (machine["gpus"] if device == "cuda" and outer is None else 1)
    placement = Placement(
        device=device,
        nproc=nproc,
        nnodes=fewest,
        max_nnodes=most,
        node_rank=settings.node_rank,
        endpoint=_parse_endpoint(settings.rdzv_endpoint) if most > 1 else None,
        timeout=settings.timeout,
        max_restarts=settings.max_restarts,
        shares_gpus=device == "cuda" and nproc > machine["gpus"],
        outer_ranks=outer,
        # NCCL registers the buffers of graphs and of SHARP, and needs them in plain allocations.
        expands_segments=device == "cuda" and not settings.cuda_graphs and settings.sharp == "off",
    )
    _check_mesh_fits_each_size(settings, placement)
    return _as_one_rank(placement, outer) if outer else placement


def own_environment() -> dict[str, str]:
    """This process's variables, less those that would make a rank part of an outer job."""
    outer = [*_TORCHRUN_VARIABLES, slurm.TASKS]
    if not slurm.count_tasks():  # else the plan would share the host's memory with those tasks
        outer.append(slurm.TASKS_PER_NODE)
    return {name: value for name, value in os.environ.items() if name not in outer}


def _parse_endpoint(text: str | None) -> Endpoint:
    if not text:
        raise InputError("--nnodes needs --rdzv-endpoint HOST:PORT, the same on every host")
    has_port = ":" in text and not text.endswith("]")
    host, _, port = text.rpartition(":") if has_port else (text, "", str(_DEFAULT_PORT))
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--rdzv-endpoint is {text!r}: give HOST:PORT, with a port up to 65535")
    return Endpoint(host.strip("[]"), int(port))


def _check_mesh_fits_each_size(settings: Settings, placement: Placement) -> None:
    """Better now than in the night in which a host is lost."""
    fixed = settings.fixed_ranks
    if placement.max_nnodes > placement.nnodes and placement.nproc % fixed:
        raise InputError(
            f"with --nnodes {settings.nnodes} the mesh must fit each number of hosts: --replicas "
            f"times --context-parallel is {fixed}, and must divide --nproc, {placement.nproc}"
        )


def _is_under_torchrun() -> bool:
    return any(os.environ.get(name) for name in _TORCHRUN_VARIABLES)


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _outer_ranks() -> int | None:
    """A set of variables that is only half there counts too: the rank names what is missing."""
    if _is_under_torchrun():
        return _number_in("WORLD_SIZE") or 1
    size = slurm.count_tasks()
    return size if size > 1 else None


def _as_one_rank(placement: Placement, size: int) -> Placement:
    """Each task of srun counts as a host with one rank. torchrun watches over its own."""
    if _is_under_torchrun():
        if placement.max_restarts:
            raise InputError("torchrun started this command: give --max-restarts to torchrun")
        return placement
    rank, local_rank = _number_in("SLURM_PROCID"), _number_in("SLURM_LOCALID")
    host, port = os.environ.get("MASTER_ADDR"), _number_in("MASTER_PORT")
    if rank is None or local_rank is None or not host or not port or port >= 2**16:
        # The rank names what is missing, unless its own session makes it look typed in a shell.
        os.environ.pop(slurm.TERMINAL, None)
        return placement
    return replace(
        placement,
        nnodes=size,
        max_nnodes=size,
        node_rank=rank,
        endpoint=Endpoint(host, port),
        first_local_rank=local_rank,
    )
