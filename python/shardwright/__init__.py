"""Shardwright: fully sharded data-parallel training on a C++ engine.

Names load at their first use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardwright import _native

if TYPE_CHECKING:
    from shardwright import checkpoint, megatron, optim
    from shardwright.clipping import clip_grad_norm_
    from shardwright.fsdp import auto_shard, fully_shard, is_sharded, materialize
    from shardwright.mesh import DeviceMesh
    from shardwright.patching import patch, unpatch

__version__ = "0.1.0"
__all__ = [
    "DeviceMesh",
    "auto_shard",
    "checkpoint",
    "clip_grad_norm_",
    "fully_shard",
    "is_sharded",
    "materialize",
    "megatron",
    "optim",
    "patch",
    "unpatch",
]

_SUBMODULES = {"checkpoint", "errors", "megatron", "optim"}
_HOMES = {
    "DeviceMesh": "mesh",
    "auto_shard": "fsdp",
    "clip_grad_norm_": "clipping",
    "fully_shard": "fsdp",
    "is_sharded": "fsdp",
    "materialize": "fsdp",
    "patch": "patching",
    "unpatch": "patching",
}

_native.check_on_import()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
