"""Decides where ranks run, and starts them there through torchrun."""

import logging
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any

from shardwright.errors import InputError, RunError
from shardwright.train.settings import Settings

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_SLURM_SIZE = "SLURM_STEP_NUM_TASKS"


@dataclass(frozen=True)
class Placement:
    """The default is one rank on the CPU."""

    device: str = "cpu"
    nproc: int = 1
    nnodes: int = 1
    node_rank: int | None = None
    endpoint: str | None = None
    timeout: float = 600.0
    shares_gpus: bool = False
    outer_ranks: int | None = None
    """The size of the job, if torchrun or srun started this command as one of its ranks."""

    @property
    def ranks(self) -> int:
        return self.outer_ranks or self.nproc * self.nnodes

    def for_job(self) -> dict[str, Any]:
        return {"device": self.device, "timeout": self.timeout, "shares_gpus": self.shares_gpus}


def place(settings: Settings, machine: dict[str, Any]) -> Placement:
    device = _choose_device(settings.device, machine)
    outer = _outer_ranks() if settings.nproc is None and settings.nnodes == 1 else None
    nproc = settings.nproc or (machine["gpus"] if device == "cuda" and outer is None else 1)
    if settings.nnodes > 1 and not settings.rdzv_endpoint:
        raise InputError("--nnodes needs --rdzv-endpoint HOST:PORT, the same on every machine")
    if (settings.node_rank or 0) >= settings.nnodes:
        raise InputError(f"--node-rank must be below --nnodes, which is {settings.nnodes}")
    return Placement(
        device=device,
        nproc=nproc,
        nnodes=settings.nnodes,
        node_rank=settings.node_rank,
        endpoint=settings.rdzv_endpoint,
        timeout=settings.timeout,
        shares_gpus=device == "cuda" and nproc > machine["gpus"],
        outer_ranks=outer,
    )


def count_gpus(machine: dict[str, Any]) -> int:
    if machine["gpu_backend"]:
        return int(machine["gpus"])
    import torch  # a build without CUDA cannot see them itself

    return torch.cuda.device_count()


def _choose_device(asked: str, machine: dict[str, Any]) -> str:
    if asked == "cpu":
        return asked
    gpus = count_gpus(machine)
    device = "cuda" if gpus or asked == "cuda" else "cpu"
    if device == "cuda" and not gpus:
        raise InputError("--device cuda, but torch sees no GPU: check the driver, or use cpu")
    if device == "cuda" and not machine["gpu_backend"]:
        raise InputError(
            "there is a GPU, but shardwright was built without nvcc: install it again with nvcc "
            "on the PATH, or give --device cpu"
        )
    return device


def _outer_ranks() -> int | None:
    """A set of variables that is only half there counts too: the rank names what is missing."""
    if any(os.environ.get(name) for name in _TORCHRUN_VARIABLES):
        size = os.environ.get("WORLD_SIZE", "")
        return int(size) if size.isdigit() else 1
    size = os.environ.get(_SLURM_SIZE, "")
    return int(size) if size.isdigit() and int(size) > 1 else None


def launch(command: list[str], placement: Placement) -> list[str]:
    """Runs this machine's ranks to their end. Returns a line for each that a signal killed."""
    if placement.nproc * placement.nnodes > 1:
        os.environ.update(_variables(placement))
        codes = _run_under_torchrun(command, placement)
    else:
        alone = () if placement.outer_ranks else (*_TORCHRUN_VARIABLES, _SLURM_SIZE)
        variables = {name: value for name, value in os.environ.items() if name not in alone}
        codes = {0: subprocess.run(command, env=variables, start_new_session=True).returncode}
    return [
        f"rank {rank} was killed by {signal.Signals(-code).name}"
        + (", perhaps for want of memory" if -code == signal.SIGKILL else "")
        for rank, code in codes.items()
        if code < 0 and -code != signal.SIGTERM  # torchrun's, to the ranks that are left
    ]


def _variables(placement: Placement) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0))
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // placement.nproc))}
    defaults["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    if placement.nnodes == 1:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    if placement.shares_gpus:
        defaults |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return {name: value for name, value in defaults.items() if name not in os.environ}


@contextmanager
def _rendezvous(placement: Placement) -> Iterator[dict[str, Any]]:
    from torch.distributed import TCPStore

    if placement.nnodes == 1:
        # torchrun shares this server, so nothing can take the port between choosing and using it.
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, multi_tenant=True)
        placement = replace(placement, node_rank=0, endpoint=f"127.0.0.1:{store.port}")
    seconds = int(placement.timeout)
    yield {
        "rdzv_backend": "c10d" if placement.node_rank is None else "static",
        "rdzv_endpoint": placement.endpoint,
        "rdzv_configs": {"rank": placement.node_rank, "timeout": seconds, "join_timeout": seconds},
        "run_id": "shardwright",
    }


def _run_under_torchrun(command: list[str], placement: Placement) -> dict[int, int]:
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    with (
        TemporaryDirectory(prefix="shardwright-torchrun-") as logs,
        _rendezvous(placement) as meeting,
    ):
        config = LaunchConfig(
            min_nodes=placement.nnodes,
            max_nodes=placement.nnodes,
            nproc_per_node=placement.nproc,
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=logs),
            signals_to_handle="SIGQUIT",  # on the others, torchrun would kill a rank that is saving
            **meeting,
        )
        logging.disable(logging.ERROR)  # the ranks report their own failures, and better
        try:
            elastic_launch(config, command[0])(*command[1:])
        except ChildFailedError as error:
            return {rank: failure.exitcode for rank, failure in error.failures.items()}
        except (RendezvousError, DistError) as error:
            reason = str(error).partition("\n")[0]
            raise RunError(
                f"the machines did not meet at {config.rdzv_endpoint}: {reason}"
            ) from None
        finally:
            logging.disable(logging.NOTSET)
    return {}
