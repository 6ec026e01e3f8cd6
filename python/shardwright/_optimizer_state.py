"""A PyTorch optimizer's state and settings, under the names that a checkpoint gives them."""

import json
import os
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright._extension import native
from shardwright.errors import InputError, UnsupportedError
from shardwright.optim import fresh_state

STATE_KEYS = ("exp_avg", "exp_avg_sq", "step")
State = dict[str, torch.Tensor]


def _optimized(optimizer: Optimizer, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    names = {id(tensor): name for name, tensor in tensors.items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) not in names for parameter in parameters):
        raise InputError(
            "the optimizer holds a parameter that the model does not: make it after sharding"
        )
    return {names[id(parameter)]: parameter for parameter in parameters}


def states_of(optimizer: Optimizer, tensors: dict[str, torch.Tensor]) -> dict[str, State]:
    found = {name: optimizer.state.get(p) for name, p in _optimized(optimizer, tensors).items()}
    states = {name: state for name, state in found.items() if state}
    for name, state in states.items():
        if set(state) != set(STATE_KEYS):
            raise UnsupportedError(
                f"the optimizer keeps {', '.join(state)} for {name}, and only Adam's state can be "
                "saved: use torch.distributed.checkpoint"
            )
    return states


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The numbers of each group, such as the rate; not how the optimizer is implemented."""
    return [
        {
            key: value.item() if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if isinstance(value, int | float | tuple | torch.Tensor) and not isinstance(value, bool)
        }
        for group in optimizer.param_groups
    ]


def make_room(
    path: str | os.PathLike[str], optimizer: Optimizer, tensors: dict[str, torch.Tensor]
) -> tuple[dict[str, State], list[dict[str, Any]]]:
    """State for each parameter that has some in the checkpoint, and the groups' settings."""
    reader = native.checkpoint.Reader(path)
    stored = {info.name for info in reader.tensors() if info.has_moments}
    if not stored and not reader.metadata.optimizer:
        raise InputError(f"{path} holds no optimizer state: load it without the optimizer")
    settings = json.loads(reader.metadata.run).get("param_groups", [])
    if settings and len(settings) != len(optimizer.param_groups):
        raise InputError(
            f"{path} was saved with {len(settings)} parameter groups, and the optimizer has "
            f"{len(optimizer.param_groups)}: make it as before, or load without it"
        )
    if stored and "betas" not in optimizer.defaults:
        raise InputError(
            f"{path} holds Adam's state, which {type(optimizer).__name__} cannot use: load it "
            "without the optimizer"
        )
    present = states_of(optimizer, tensors)
    on_device = bool(optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
    states = {
        name: present.get(name) or fresh_state(parameter, step_on_device=on_device)
        for name, parameter in _optimized(optimizer, tensors).items()
        if name in stored
    }
    return states, settings
