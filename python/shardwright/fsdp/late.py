"""Parameters that were added to a model after it was sharded, as PEFT adds an adapter.

An optimizer may hold them already, so they stay whole on every rank, and get the mean gradient.
"""

import hashlib
import json
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as torch_modules

from shardwright.errors import InputError
from shardwright.fsdp.parameters import Site, own_modules, sites_of
from shardwright.fsdp.unit import Unit

_registrations = 0
_watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def _count(parent: nn.Module, *_: object) -> None:
    """Only in sharded models: transformers makes a new ModuleList in each forward."""
    global _registrations
    _registrations += id(parent) in _watched


# Looking through a model at every step would cost more than the rest of a call.
torch_modules.register_module_module_registration_hook(_count)
torch_modules.register_module_parameter_registration_hook(_count)


class LateParameters:
    """Those in the units of one tree."""

    def __init__(self, units: list[Unit]) -> None:
        self._units = units
        self._seen_registrations = -1
        self._found: list[tuple[Unit, Site]] = []
        self._trained: dict[nn.Parameter, Unit] = {}

    def follow_modules(self) -> bool:
        """Returns whether there are any to average."""
        if self._seen_registrations != _registrations:
            self._seen_registrations = _registrations
            self._found = [(unit, site) for unit in self._units for site in _late_sites(unit)]
        if not self._found and not self._trained:
            return False
        sites = {site.get(): (unit, site) for unit, site in self._found if _is_whole(site.get())}
        if new := {p: sites[p][1] for p in sites if p.requires_grad and p not in self._trained}:
            _check_can_average(self._units[0], new)
        self._trained = {p: sites[p][0] for p in sites if p in new or p in self._trained}
        return bool(self._trained)

    def average_gradients(self) -> None:
        """What earlier backwards left is the same on all ranks, so the mean keeps it."""
        by_kind: dict[object, list[nn.Parameter]] = {}
        for parameter, unit in self._trained.items():
            settings = unit.settings
            if parameter.requires_grad and settings.reduce_gradients and settings.sync_replicas:
                by_kind.setdefault((parameter.dtype, parameter.device), []).append(parameter)
        for parameters in by_kind.values():
            _average(parameters, self._units[0])


def _is_whole(parameter: object) -> bool:
    return isinstance(parameter, nn.Parameter) and not isinstance(parameter, DTensor)


def _late_sites(unit: Unit) -> Iterator[Site]:
    known = {*unit.sites, *unit.ignored}
    for module in own_modules(unit.modules):
        _watched[id(module)] = module
        yield from (site for site in sites_of(module) if site not in known)


def _check_can_average(unit: Unit, parameters: dict[nn.Parameter, Site]) -> None:
    paths = unit.tree.paths()
    mine = {
        site.name(paths): hashlib.sha256(
            parameter.detach().cpu().flatten().view(torch.uint8).numpy().data
        ).hexdigest()
        for parameter, site in parameters.items()
    }
    for part in unit.link.control.all_gather_bytes(json.dumps(mine).encode(), None):
        if differing := sorted(mine.items() ^ json.loads(part).items()):
            raise InputError(
                f"{differing[0][0]} was added after fully_shard, and differs between the ranks: "
                "add it before sharding, or seed every rank alike before adding it"
            )
    if unit.settings.divide_factor != unit.link.ranks:
        raise InputError(
            f"{next(iter(mine))} was added after fully_shard, so it can have no gradient divide "
            "factor: add it before sharding"
        )


@torch.no_grad()
def _average(parameters: list[nn.Parameter], unit: Unit) -> None:
    """A parameter that no rank used keeps no gradient."""
    has_gradient = [parameter.grad is not None for parameter in parameters]
    parts = [(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()) for p in parameters]
    flat = torch.cat([*(part.flatten() for part in parts), parts[0].new_tensor(has_gradient)])
    flat = flat.to(unit.link.device, torch.promote_types(flat.dtype, torch.float32))
    for group in unit.mesh.get_all_groups():
        dist.all_reduce(flat, group=group)
    *means, users = (flat / unit.link.ranks).split([*(p.numel() for p in parts), len(parts)])
    are_used = has_gradient if all(has_gradient) else users.bool().tolist()
    for parameter, part, mean, is_used in zip(parameters, parts, means, are_used, strict=True):
        if is_used:
            parameter.grad = part.copy_(mean.view_as(part))
