"""Where the ranks run, and how they talk."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from shardwright.errors import InputError
from shardwright.settings.section import Section, flag

_flag = partial(flag, "Ranks")

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(Section):
    nproc: Annotated[
        int | None, _flag("Ranks on this host. Default: one per GPU, else 1.", min=1)
    ] = None
    nnodes: Annotated[
        str, _flag("Hosts: N, or MIN:MAX. Run the command on each.", metavar="N|MIN:MAX")
    ] = "1"
    node_rank: Annotated[
        int | None, _flag("This host's number. 0 is the host of --rdzv-endpoint.", min=0)
    ] = None
    rdzv_endpoint: Annotated[str | None, _flag("HOST:PORT of the first host.")] = None
    max_restarts: Annotated[
        int, _flag("Go on from the last checkpoint after this many failures.", min=0)
    ] = 0
    timeout: Annotated[float, _flag("Seconds to wait for another rank.", min=1)] = 600.0
    device: Annotated[Device, _flag("auto is cuda if there is a GPU.")] = "auto"
    replicas: Annotated[
        int | None,
        _flag(
            "Copies of the sharded model. Default: 1, or on several GPU hosts the fastest count.",
            min=1,
        ),
    ] = None
    context_parallel: Annotated[int, _flag("Ranks that share a sequence.", min=1)] = 1
    expert_parallel: Annotated[
        int | None, _flag("Ranks that divide the experts. Default: the fastest count.", min=0)
    ] = None
    reduce: Annotated[
        Literal["auto", "sum", "exchange"], _flag("auto is exchange on CPU, sum on CUDA.")
    ] = "auto"
    reduce_dtype: Annotated[
        Literal["auto", "fp32", "bf16"],
        _flag("What --reduce sum sends and adds; auto is --state-dtype."),
    ] = "auto"
    sharp: Annotated[
        Literal["off", "auto", "require"], _flag("Reduce in the switch; require stops without it.")
    ] = "off"
    sharp_group: Annotated[
        Literal["shards", "replicas"], _flag("The one group that asks for SHARP.")
    ] = "shards"
    profile: Annotated[bool, _flag("Write a trace of a few steps for Perfetto.")] = False

    @property
    def host_range(self) -> tuple[int, int]:
        """The fewest and the most hosts of --nnodes."""
        match = re.fullmatch(r"(\d+)(?::(\d+))?", str(self.nnodes))
        fewest, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= fewest <= most:
            raise InputError(f"--nnodes is {self.nnodes}: give a number, or a range such as 2:4")
        return fewest, most

    @property
    def fixed_ranks(self) -> int:
        """What the given dimensions of the mesh multiply to."""
        return (self.replicas or 1) * self.context_parallel

    def check_mesh(self, ranks: int) -> None:
        if ranks % self.fixed_ranks == 0:
            return self._check_experts(ranks // (self.replicas or 1))
        divisors = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
        raise InputError(
            f"the mesh does not fit {ranks} rank(s): --replicas {self.replicas or 1} times "
            f"--context-parallel {self.context_parallel} must divide them. Make that product one "
            f"of {divisors}, or change --nproc."
        )

    def _check_experts(self, ranks: int) -> None:
        if ranks % (self.expert_parallel or 1) != 0:
            raise InputError(
                f"--expert-parallel {self.expert_parallel} must divide the {ranks} rank(s) of a "
                "replica: lower it, or change --nproc"
            )

    def check(self) -> None:
        super().check()
        if (self.node_rank or 0) >= self.host_range[1]:
            raise InputError(f"--node-rank must be below --nnodes, which is {self.nnodes}")
