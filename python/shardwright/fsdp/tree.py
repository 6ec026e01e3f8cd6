"""Gives the units under one root an engine, when they are first used."""

import functools
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright._extension import native
from shardwright.errors import InputError
from shardwright.fsdp.link import Link
from shardwright.fsdp.parameters import Site, is_cut_over, own_modules
from shardwright.fsdp.unfilled import check_filled
from shardwright.fsdp.unit import Unit, unit_of

# DTensor.__init__ does nothing, slowly.
_wrap_gradient = functools.partial(DTensor.__new__, DTensor, requires_grad=False)


class Tree:
    """The units of one root that share a mesh, inner ones first.

    Shards and gradients belong to the parameters, and settings to the units. So when the user
    replaces, ties, casts or moves a parameter, the engine is simply made again.
    """

    def __init__(self, root: Unit, units: list[Unit]) -> None:
        self._root = root
        self._units = units
        self._engine: native.Engine | None = None
        self.parameter_ids: set[int] = set()
        for index, unit in enumerate(units):
            unit.tree, unit.index = self, index

    def engine(self) -> native.Engine:
        if self._engine is None or not self._engine.follow_modules():
            self._engine = None  # puts the sharded parameters back in their modules
            self._engine = self._build()
            for unit in self._units:
                self.configure(unit)
        return self._engine

    def drop_engine(self) -> None:
        self._engine = None

    def shed_moved_units(self) -> None:
        """Another root has taken some units, or all."""
        self._engine = None
        Tree(self._root, [unit for unit in self._units if unit.tree is self])

    def drop_engine_if_stale(self) -> None:
        """Lets go of shards that the modules no longer hold."""
        if self._engine is not None and not self._engine.follow_modules():
            self._engine = None

    def recover(self) -> None:
        if self._engine is not None:
            self._engine.recover()

    def reshard(self, unit: Unit | None = None) -> None:
        if self._engine is not None:
            self._engine.reshard(None if unit is None else unit.index)

    def configure(self, unit: Unit) -> None:
        if self._engine is None:
            return
        settings = unit.settings
        reshard, over = _resharding(unit)
        self._engine.configure(
            unit.index,
            reshard_after_forward=reshard,
            reshard_over=over,
            gradient_scale=1 / settings.divide_factor,
            reduce_gradients=settings.reduce_gradients,
            sync_replicas=settings.sync_replicas,
            reshard_after_backward=settings.reshard_after_backward,
            forward_prefetch=[u.index for u in settings.forward_prefetch if u.tree is self],
            backward_prefetch=[u.index for u in settings.backward_prefetch if u.tree is self],
        )

    def _build(self) -> native.Engine:
        paths = _paths_under(self._root)
        sites = {unit: _current_sites(unit, paths) for unit in self._units}
        owners: dict[int, Unit] = {}
        uses: dict[int, list[Site]] = {}
        for unit in self._units:
            for site in sites[unit]:
                owners.setdefault(id(site.get()), unit)
                uses.setdefault(id(site.get()), []).append(site)
        check_filled(self._units, paths)
        self.parameter_ids = set(owners)

        engine = native.Engine(self._units[0].link.groups, _wrap_gradient)
        for unit in self._units:
            used = dict.fromkeys(id(site.get()) for site in sites[unit])
            owned = [uses[key] for key in used if owners[key] is unit]
            engine.add_unit(
                _label(unit, paths),
                [
                    (_name(tied[0], paths), tied[0].get(), [(m._parameters, k) for m, k in tied])
                    for tied in owned
                ],
                [owners[key].index for key in used if owners[key] is not unit],
                _options(unit, [tied[0].get() for tied in owned]),
            )
        return engine


def plant(root: Unit) -> None:
    """Sorts all units under `root` into trees, one for each mesh."""
    by_link: dict[Link, list[Unit]] = {}
    units = units_under(*root.modules)
    earlier = {unit.tree for unit in units if hasattr(unit, "tree")}
    for unit in units:
        if unit is not root:
            unit.enclosing = root
        by_link.setdefault(unit.link, []).append(unit)
    for members in by_link.values():
        Tree(root, members)
    for tree in earlier:
        tree.shed_moved_units()


def units_under(*modules: nn.Module) -> list[Unit]:
    """Inner units come first, and otherwise the order is the model's."""
    seen: set[nn.Module] = set()

    def visit(module: nn.Module) -> Iterator[Unit]:
        seen.add(module)
        for child in module.children():
            if child not in seen:
                yield from visit(child)
        if (unit := unit_of(module)) is not None:
            yield unit

    return list(dict.fromkeys(unit for module in modules for unit in visit(module)))


def _paths_under(root: Unit) -> dict[nn.Module, str]:
    return {module: path for top in root.modules for path, module in top.named_modules()}


def _label(unit: Unit, paths: dict[nn.Module, str]) -> str:
    """Ranks compare these, so the number tells apart units of one name in different trees."""
    module = unit.modules[0]
    return f"{paths.get(module) or type(module).__name__.removeprefix('FSDP')} #{unit.number}"


def _name(site: Site, paths: dict[nn.Module, str]) -> str:
    return f"{paths.get(site.module, '')}.{site.key}".lstrip(".")


def _current_sites(unit: Unit, paths: dict[nn.Module, str]) -> list[Site]:
    """Without those whose module has left the model, or has become a unit of its own."""
    modules = set(own_modules(unit.modules))
    sites = [site for site in unit.sites if site.module in modules]
    for site in sites:
        _prepare_shard(site.get(), _name(site, paths), unit)
    return sites


def _prepare_shard(parameter: DTensor, name: str, unit: Unit) -> None:
    if not is_cut_over(parameter, unit.mesh):
        raise InputError(
            f"{name} was sharded, and has since been removed or replaced by something that is not "
            "sharded like it. Load whole tensors with torch.distributed.checkpoint.state_dict."
            "set_model_state_dict, and change a model's structure before sharding it"
        )
    local = parameter._local_tensor
    if local.is_meta:
        raise InputError(
            f"{name} is still on the meta device: call shardwright.materialize(model), or "
            "model.to_empty(device=...) and load the weights"
        )
    if local.device != unit.shard_device:
        raise InputError(
            f"the shard of {name} is on {local.device}, but its mesh and offload policy keep it on "
            f"{unit.shard_device}: move it there"
        )
    if not local.is_contiguous():
        local.data = local.contiguous()
    if unit.pins_shards and not local.is_pinned():
        local.data = local.pin_memory()


def _options(unit: Unit, parameters: list[torch.Tensor]) -> native.ShardOptions:
    precision = unit.precision
    asked = precision.reduce_dtype
    return native.ShardOptions(
        compute_dtype=precision.param_dtype,
        reduce_dtype=asked or precision.param_dtype,
        offload=unit.shard_device != unit.link.device,
        # An exchange adds in the shard's dtype, which must not be less than what was asked for.
        force_sum=asked is not None
        and any(p.requires_grad and p.itemsize < asked.itemsize for p in parameters),
    )


def _resharding(unit: Unit) -> tuple[bool, int]:
    """Whether to reshard after forward, and over how many ranks; 0 is all."""
    wanted = unit.settings.reshard_after_forward
    if wanted is None:
        return unit.enclosing is not None, 0
    if isinstance(wanted, bool):
        return wanted, 0
    return wanted > 1, 0 if wanted == unit.link.shard_ranks else wanted
