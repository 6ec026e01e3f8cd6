"""Operators on lists, as optimizers use, where some parameters are sharded and some are whole."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor


def is_mixed(name: str, args: Sequence[Any]) -> bool:
    takes_lists = name.startswith(("_foreach_", "_fused_")) and args and _is_list(args[0])
    return bool(takes_lists) and len({isinstance(tensor, DTensor) for tensor in args[0]}) == 2


def run_on_each_kind(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kinds = [isinstance(tensor, DTensor) for tensor in args[0]]

    def run(sharded: bool) -> Any:
        def part(value: Any) -> Any:
            if not (_is_list(value) and len(value) == len(kinds)):
                return value
            return [item for item, kind in zip(value, kinds, strict=True) if kind == sharded]

        return func(*map(part, args), **{key: part(value) for key, value in kwargs.items()})

    results = {sharded: run(sharded) for sharded in (True, False)}
    if results[False] is None:
        return None
    remaining = {sharded: iter(result) for sharded, result in results.items()}
    return type(results[False])(next(remaining[kind]) for kind in kinds)


def _is_list(value: object) -> bool:
    return isinstance(value, tuple | list)
