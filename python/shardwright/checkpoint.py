"""Saves and loads a sharded model with its optimizer, in Shardwright's own format."""

import dataclasses
import json
import os
import weakref
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwright._extension import native
from shardwright._optimizer_state import STATE_KEYS, State, make_room, settings_of, states_of
from shardwright._tensors import local_of, own_rows
from shardwright.errors import InputError, UnsupportedError
from shardwright.fsdp.link import Link
from shardwright.fsdp.parameters import is_cut_over
from shardwright.fsdp.unit import Unit, sharded_units

_checkpointers: weakref.WeakKeyDictionary[Link, dict[str, "native.checkpoint.Checkpointer"]] = (
    weakref.WeakKeyDictionary()
)


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What was passed to `save` beside the model and the optimizer."""

    step: int
    extra: dict[str, Any]


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    step: int = 0,
    extra: dict[str, Any] | None = None,
    distrib_optim_sharding_type: str = "dp_reshardable",
) -> None:
    """Writes a checkpoint to `path`, a new folder that all ranks see. Every rank calls it.

    On return it is committed; after a failure there is none. The optimizer is of Adam's kind, or
    has no state. `extra` is rank 0's, and must fit in JSON, as a scheduler's state_dict does.
    """
    root = _root_of(model)
    tensors, aliases = _named_tensors(model, root)
    states = states_of(optimizer, tensors) if optimizer else {}
    metadata = native.checkpoint.Metadata(
        step=step,
        optimizer=type(optimizer).__name__.lower() if optimizer else "",
        aliases=aliases,
        run=_to_json({"param_groups": settings_of(optimizer)} if optimizer else {}, "param_groups"),
        extra=_to_json(extra or {}, "extra"),
    )
    pieces = [_piece(name, tensor, states.get(name)) for name, tensor in tensors.items()]
    _checkpointer(root.link, distrib_optim_sharding_type).save(path, pieces, metadata)


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Loaded:
    """Fills the model, and the optimizer if one is given, in place. Every rank calls it.

    The checkpoint may come from any number of ranks. Names and shapes are checked before anything
    changes, and every byte against its checksum.
    """
    root = _root_of(model)
    tensors, _ = _named_tensors(model, root)
    states, settings = make_room(path, optimizer, tensors) if optimizer else ({}, [])
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device: call model.to_empty(device=...) first")
    pieces = [_piece(name, tensor, states.get(name)) for name, tensor in tensors.items()]
    loaded = _checkpointer(root.link).load(path, pieces, weights_only=optimizer is None)
    if optimizer:
        optimizer.state.clear()
        optimizer.state.update({tensors[name]: state for name, state in states.items()})
        for group, saved in zip(optimizer.param_groups, settings, strict=False):
            group.update({k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()})
    return Loaded(loaded.metadata.step, json.loads(loaded.metadata.extra))


def _root_of(model: nn.Module) -> Unit:
    units = sharded_units(model)
    if any(unit.link is not units[-1].link for unit in units):
        raise UnsupportedError("the model lies on several meshes: use torch.distributed.checkpoint")
    return units[-1]


def _checkpointer(link: Link, layout: str = "dp_reshardable") -> "native.checkpoint.Checkpointer":
    made = _checkpointers.setdefault(link, {})
    if layout not in made:
        made[layout] = native.checkpoint.Checkpointer(link.control, layout=layout, background=False)
    return made[layout]


def _named_tensors(model: nn.Module, root: Unit) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Each tensor under its first name, and its other names."""
    first_names: dict[int, str] = {}
    tensors, aliases = {}, {}
    for key, value in model.state_dict(keep_vars=True).items():
        name = ".".join(part for part in key.split(".") if part != "_orig_mod")
        if value is None:
            continue
        is_foreign = isinstance(value, DTensor) and not is_cut_over(value, root.mesh)
        if is_foreign or not isinstance(value, torch.Tensor):
            raise UnsupportedError(
                f"{name} is neither a plain tensor nor sharded by Shardwright: use "
                "torch.distributed.checkpoint"
            )
        if first_names.setdefault(id(value), name) == name:
            tensors[name] = value
        else:
            aliases[name] = first_names[id(value)]
    return tensors, aliases


def _piece(name: str, tensor: torch.Tensor, state: State | None) -> "native.checkpoint.Piece":
    rows = own_rows(tensor)
    return native.checkpoint.Piece(
        name,
        local_of(tensor).detach(),
        *([local_of(state[key]) for key in STATE_KEYS] if state else []),
        shape=tensor.shape,
        rows=None if rows is None else (rows.start, rows.stop),
    )


def _to_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must fit in JSON: {error}") from error
