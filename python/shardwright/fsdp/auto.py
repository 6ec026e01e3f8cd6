"""Chooses a model's units."""

import collections
import logging
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from shardwright.errors import InputError
from shardwright.fsdp.api import fully_shard
from shardwright.fsdp.parameters import sites_of, uses_of
from shardwright.fsdp.unit import unit_of

logger = logging.getLogger("shardwright")

Model = TypeVar("Model", bound=nn.Module)
Kind = type | str


def auto_shard(
    model: Model, sub_modules_to_wrap: Iterable[Kind] | Kind | None = None, **options: Any
) -> Model:
    """Calls `fully_shard(..., **options)` on each block of `model`, and then on the model.

    The blocks are the modules of the classes in `sub_modules_to_wrap`, given as types or names. By
    default they are those in the model's `_no_split_modules`, or else its repeated blocks. Blocks
    that share a weight form one unit; one that shares with the rest of the model stays in the root.
    """
    if unit_of(model) is not None:
        raise InputError(f"this {type(model).__name__} is sharded already")
    blocks, reason = _choose_blocks(model, sub_modules_to_wrap)
    shard_blocks(model, blocks, reason, **options)
    return model


def shard_blocks(model: nn.Module, blocks: list[nn.Module], reason: str, **options: Any) -> None:
    """`blocks` lists parents before their children."""
    blocks = [b for b in blocks if unit_of(b) is None and next(b.parameters(), None) is not None]
    units = _keep_ties_together(model, blocks)
    paths = {module: path for path, module in model.named_modules()}
    names = ["+".join(paths[module] for module in unit) for unit in units]
    for unit in sorted(units, key=lambda unit: -max(paths[m].count(".") for m in unit)):
        fully_shard(unit, **options)
    if options.get("reshard_after_forward") is True:  # backward needs the root at once
        options["reshard_after_forward"] = None
    fully_shard(model, **options)
    logger.info("units, by %s: %s", reason, ", ".join([*names, "the root"]))
    if not units:
        logger.warning("the whole model is one unit, so it is gathered all at once")


def _choose_blocks(
    model: nn.Module, kinds: Iterable[Kind] | Kind | None
) -> tuple[list[nn.Module], str]:
    if kinds is not None:
        kinds = [kinds] if isinstance(kinds, type | str) else list(kinds)
        for kind in kinds:
            _check_matches(model, kind)
        return list(matching(model, kinds, nested=True)), "sub_modules_to_wrap"
    declared = [n for m in model.modules() for n in getattr(m, "_no_split_modules", None) or ()]
    if blocks := list(matching(model, declared, nested=False)):
        return blocks, "_no_split_modules"
    return list(dict.fromkeys(_repeated_blocks(model))), "repeated blocks"


def _is_of(module: nn.Module, kind: Kind) -> bool:
    if isinstance(kind, str):
        return any(base.__name__ == kind for base in type(module).__mro__)
    return isinstance(module, kind)


def _check_matches(model: nn.Module, kind: Kind) -> None:
    if not isinstance(kind, type | str):
        raise InputError(f"sub_modules_to_wrap holds classes or their names, not {kind!r}")
    if not any(_is_of(module, kind) for module in model.modules()):
        present = sorted({type(module).__name__ for module in model.modules()})
        raise InputError(
            f"no module is a {getattr(kind, '__name__', kind)}; the model has {', '.join(present)}"
        )


def matching(model: nn.Module, kinds: list[Kind], nested: bool) -> Iterator[nn.Module]:
    """The modules of those kinds inside `model`; unless `nested`, only the outermost."""
    inside: set[nn.Module] = {model}
    for module in model.modules():
        if module not in inside and any(_is_of(module, kind) for kind in kinds):
            inside.update(() if nested else module.modules())
            yield module


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost list elements that have a sibling of their own class."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    counts = collections.Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        if "expert" in name.lower():  # the data decide which a rank calls
            continue
        has_forward = type(child).forward is not nn.Module.forward
        if is_list and has_forward and counts[type(child)] > 1:
            yield child
        else:
            yield from _repeated_blocks(child)


def _keep_ties_together(model: nn.Module, blocks: list[nn.Module]) -> list[list[nn.Module]]:
    """Groups the blocks into units. A tie with the root would keep a block gathered throughout."""
    home = dict.fromkeys(model.modules(), model)
    for block in blocks:
        home.update(dict.fromkeys(block.modules(), block))
    uses = uses_of(site for module in model.modules() for site in sites_of(module))

    groups = {block: {block} for block in (model, *blocks)}
    for tied in uses.values():
        merged = set().union(*(groups[home[site.module]] for site in tied))
        groups.update(dict.fromkeys(merged, merged))
    units: dict[int, list[nn.Module]] = {}
    for block in blocks:
        if model not in groups[block]:
            units.setdefault(id(groups[block]), []).append(block)
    return list(units.values())
