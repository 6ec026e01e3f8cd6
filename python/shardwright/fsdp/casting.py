"""Casts and moves the tensors that go into and out of a unit."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch


def convert(value: Any, dtype: torch.dtype | None, device: torch.device | None = None) -> Any:
    """`value` with its floating tensors in `dtype`, and all of them on `device`."""

    def one(tensor: torch.Tensor) -> torch.Tensor:
        if device is not None and tensor.device != device:
            tensor = tensor.to(device)
        if dtype is not None and tensor.dtype != dtype and tensor.is_floating_point():
            tensor = tensor.to(dtype)
        return tensor

    return _map(one, value)


def _map(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A container in which nothing changes keeps its identity: the callee may write to it."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [_map(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        return _with_changes(function, value, dict(value), type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _with_changes(function, value, fields, object.__setattr__)
    return value


def _with_changes(
    function: Callable[[torch.Tensor], torch.Tensor],
    container: Any,
    items: dict[Any, Any],
    store: Callable[[Any, Any, Any], None],
) -> Any:
    result = container
    for key, old in items.items():
        new = _map(function, old)
        if new is not old:
            result = copy.copy(container) if result is container else result
            store(result, key, new)
    return result
