"""The compiled extension. It is private: include/shardwright/ states the rules of each call."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import Store

from shardwright._C import checkpoint as checkpoint

class DeviceMesh:
    def __init__(
        self,
        rank: int,
        size: int,
        device: torch.device,
        store: Store | None,
        dims: Sequence[tuple[str, int]],
        timeout: timedelta = ...,
        sharp: str = ...,
        sharp_group: str = ...,
    ) -> None: ...
    def sharp_report(self) -> tuple[str, str]: ...
    def shard_groups(self) -> ShardGroups: ...
    def shape(self) -> list[int]: ...
    def has_dim(self, name: str, /) -> bool: ...
    def size(self, dim: str, /) -> int: ...
    def coordinate(self, dim: str, /) -> int: ...
    def gather_bytes(
        self, data: bytes, root: int, dims: Sequence[str] | None, /
    ) -> list[bytes]: ...
    def broadcast_bytes(self, data: bytes, root: int, dims: Sequence[str] | None, /) -> bytes: ...
    def all_gather_bytes(self, data: bytes, dims: Sequence[str] | None, /) -> list[bytes]: ...

class ShardGroups:
    """`shards` and `replicas` are c10d back ends; `replicas` may be None."""

    def __init__(
        self, device: torch.device, shards: Any, replicas: Any, control: DeviceMesh
    ) -> None: ...

class ShardOptions:
    def __init__(
        self,
        compute_dtype: torch.dtype | None,
        reduce_dtype: torch.dtype | None,
        offload: bool,
        force_sum: bool,
    ) -> None: ...

class Call:
    def finish(self, output: object, /) -> None: ...
    def close(self) -> None: ...

class Engine:
    """Units are known by the order in which they were added."""

    def __init__(self, groups: ShardGroups, wrap: Callable[..., torch.Tensor], /) -> None: ...
    def add_unit(
        self,
        name: str,
        parameters: Sequence[tuple[str, torch.Tensor, Sequence[tuple[dict[str, Any], str]]]],
        lenders: Sequence[int],
        options: ShardOptions,
        /,
    ) -> None: ...
    def configure(
        self,
        unit: int,
        reshard_after_forward: bool,
        reshard_over: int,
        gradient_scale: float,
        reduce_gradients: bool,
        sync_replicas: bool,
        reshard_after_backward: bool,
        forward_prefetch: Sequence[int],
        backward_prefetch: Sequence[int],
    ) -> None: ...
    def follow_modules(self) -> bool: ...
    def enter(self, unit: int, /) -> Call: ...
    def unshard(self, unit: int, wait: bool) -> None: ...
    def reshard(self, unit: int | None, /) -> None: ...
    def recover(self) -> None: ...
    def buffer_bytes(self) -> int: ...
    def poison_released_buffers(self) -> None: ...
    def set_tracer(self, tracer: Callable[[str], None] | None, /) -> None: ...

def find_tensors(value: object, /) -> list[torch.Tensor]: ...
def adamw_update(
    parameters: Sequence[Sequence[torch.Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    /,
) -> None: ...
def sum_of_squares(tensors: Sequence[torch.Tensor], device: torch.device, /) -> torch.Tensor: ...

class SampleOrder:
    def __init__(self, path: str, seq_len: int, pack: bool, shuffle: bool, seed: int) -> None: ...
    def sequences_of_each_source(self) -> list[int]: ...
    def rows_at(self, position: int) -> list[tuple[list[int], list[int]]]: ...

def describe_megatron(
    prefix: str, max_length: int, overlong: str
) -> tuple[str, dict[str, int]]: ...
