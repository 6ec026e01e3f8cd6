"""Where the ranks run, and how they talk."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from shardwright.train.settings.section import Section, flag

_flag = partial(flag, "Ranks")

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(Section):
    nproc: Annotated[
        int | None, _flag("Ranks on this machine. Default: one per GPU, else 1.", min=1)
    ] = None
    nnodes: Annotated[int, _flag("Machines; run the command on each.", min=1)] = 1
    node_rank: Annotated[int | None, _flag("This machine's number.", min=0)] = None
    rdzv_endpoint: Annotated[str | None, _flag("HOST:PORT of the first machine.")] = None
    timeout: Annotated[float, _flag("Seconds to wait for another rank.", min=1)] = 600.0
    device: Annotated[Device, _flag("auto is cuda if there is a GPU.")] = "auto"
    replicas: Annotated[int, _flag("Copies of the sharded model.", min=1)] = 1
    context_parallel: Annotated[int, _flag("Ranks that share a sequence.", min=1)] = 1
    reduce: Annotated[
        Literal["auto", "sum", "exchange"], _flag("auto is exchange on CPU, sum on CUDA.")
    ] = "auto"
    sharp: Annotated[
        Literal["off", "auto", "require"], _flag("Reduce in the switch; require stops without it.")
    ] = "off"
    sharp_group: Annotated[
        Literal["shards", "replicas"], _flag("The one group that asks for SHARP.")
    ] = "shards"
    profile: Annotated[bool, _flag("Write a trace of a few steps for Perfetto.", "--profile")] = (
        False
    )
