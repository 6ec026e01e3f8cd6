"""Converts a checkpoint to other formats, holding about one tensor in memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from shardwright._C.checkpoint import Reader
from shardwright.errors import InputError
from shardwright.output import staged_file
from shardwright.tools.adapter import is_adapter
from shardwright.tools.export_dcp import export_dcp
from shardwright.tools.export_hf import export_hf
from shardwright.tools.export_peft import export_peft
from shardwright.tools.locate import open_checkpoint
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


def export(checkpoint: Path, out: Path, format: str = "hf", model: str | None = None) -> Path:
    """Returns the checkpoint that was exported, which for a run's folder is its newest."""
    exporters: dict[str, Callable[[Reader, Path], None]] = {
        "hf": partial(export_hf, model=model),
        "peft": export_peft,
        "dcp": export_dcp,
        "state": export_state,
    }
    if format not in exporters:
        raise InputError(f"there is no format '{format}': use one of {', '.join(exporters)}")
    reader = open_checkpoint(checkpoint)
    if out.resolve().is_relative_to(reader.path.resolve()):
        raise InputError(f"{out} is inside the checkpoint: export to another place")
    if model is not None and not (format == "hf" and is_adapter(reader)):
        raise InputError("--model is only for merging an adapter with --format hf: leave it out")
    exporters[format](reader, out)
    return reader.path
