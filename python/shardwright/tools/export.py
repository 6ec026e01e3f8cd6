"""Converts a checkpoint to other formats, holding about one tensor in memory."""

from functools import partial
from pathlib import Path

import torch

from shardwright._C.checkpoint import Reader
from shardwright.errors import InputError
from shardwright.tools.export_dcp import export_dcp
from shardwright.tools.export_hf import export_hf
from shardwright.tools.locate import open_checkpoint
from shardwright.tools.output import staged_file
from shardwright.tools.streaming import LazyTensor, write_safetensors

_STATE_PREFIXES = {"weight": "param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}


def export_state(reader: Reader, out: Path) -> None:
    """One safetensors file of fp32 param/NAME, exp_avg/NAME and exp_avg_sq/NAME."""
    tensors = [
        LazyTensor(
            f"{prefix}/{info.name}",
            info.shape,
            torch.float32 if info.dtype(role).is_floating_point else info.dtype(role),
            partial(reader.read, info.name, role),
        )
        for info in reader.tensors()
        for role, prefix in _STATE_PREFIXES.items()
        if role == "weight" or info.has_moments
    ]
    with staged_file(out) as file:
        write_safetensors(file, tensors, {"step": str(reader.metadata.step)})


_EXPORTERS = {"hf": export_hf, "dcp": export_dcp, "state": export_state}


def export(checkpoint: Path, out: Path, format: str = "hf") -> Path:
    """Returns the checkpoint that was exported, which for a run's folder is its newest."""
    if format not in _EXPORTERS:
        raise InputError(f"there is no format '{format}': use one of {', '.join(_EXPORTERS)}")
    reader = open_checkpoint(checkpoint)
    if out.resolve().is_relative_to(reader.path.resolve()):
        raise InputError(f"{out} is inside the checkpoint: export to another place")
    _EXPORTERS[format](reader, out)
    return reader.path
