"""The class of sharded parameters, which makes them right to read outside their unit's call.

A plain DTensor refuses to meet a plain tensor, with an error that names neither. And its
`full_tensor()` assumes the same gradient on all ranks, which is false under data parallelism.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_map_only

from shardwright.errors import InputError
from shardwright.fsdp import mixed_lists
from shardwright.fsdp.origin import ORIGIN_KEY, Origin, origin_of

_as_plain_dtensor = torch._C.DisableTorchFunctionSubclass

_ASSIGNMENTS = {"__set__", "__setitem__", "__iand__", "__ior__", "__ixor__", "module_load"}
# These take only a dtype, a device or a shape from one of their tensors.
_READ_NO_VALUES = {
    *("to", "type_as", "expand_as", "reshape_as", "view_as", "new_tensor"),
    *("is_set_to", "is_same_size", "_has_compatible_shallow_copy_type"),
}
_MAKE_NEW_VALUES = {
    f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn")
} | {f"new_{fill}" for fill in ("empty", "zeros", "ones", "full")}


def _direct(name: str) -> Any:
    """An attribute that optimizers read at every step, without the detour of an operator."""
    attribute = getattr(torch._C.TensorBase, name)

    def read(self: DTensor) -> Any:
        with _as_plain_dtensor():
            return attribute.__get__(self)

    return property(read, attribute.__set__, attribute.__delete__)


class GatheringDTensor(DTensor):
    """A sharded parameter, or a DTensor computed from one.

    It is gathered for an operator that has a plain tensor too. The gradient of whatever is gathered
    is the mean over the ranks, as a unit's is.
    """

    __slots__ = ()

    shape, dtype, device = map(_direct, ("shape", "dtype", "device"))

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.is_complex and args:  # optimizers ask it of each parameter at each step
            return args[0].dtype.is_complex
        name = getattr(func, "__name__", "").partition(".")[0]
        tensors = list(_tensors_in((*args, *kwargs.values())))
        plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
        if func in (torch.autograd.grad, torch.autograd.backward):
            _check_not_differentiated(args[0], args[1] if args[1:] else kwargs.get("inputs"))
        elif plain and mixed_lists.is_mixed(name, args):
            return mixed_lists.run_on_each_kind(func, args, kwargs)
        elif _needs_whole(name, args, kwargs, tensors, plain):
            return _run_on_whole(func, args, kwargs, plain)
        elif plain and _only_reads(name, args, kwargs) and any(map(_is_partial, tensors)):
            # DTensor would apply the scalar to each rank's term, but ranks' scalars may differ.
            args, kwargs = tree_map_only(_is_partial, _reduced, (args, kwargs))
            return func(*args, **kwargs)
        return _run_on_shards(name, func, args, kwargs, tensors, plain)

    @property
    def requires_grad(self) -> bool:
        _follow_flags(self)
        with _as_plain_dtensor():
            return bool(torch._C.TensorBase.requires_grad.__get__(self))  # type: ignore[attr-defined]

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        _follow_flags(self)
        with _as_plain_dtensor():
            super().requires_grad_(requires_grad)
        _follow_flags(self)
        return self

    @property
    def grad(self) -> Any:
        # After a backward that raised, a reduction may still be about to write to it.
        if (origin := origin_of(self)) and (unit := origin.unit):
            unit.recover()
        with _as_plain_dtensor():
            return torch._C.TensorBase.grad.__get__(self)  # type: ignore[union-attr]

    @grad.setter
    def grad(self, gradient: Any) -> None:
        with _as_plain_dtensor():
            torch._C.TensorBase.grad.__set__(self, gradient)  # type: ignore[union-attr]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, value: Any) -> None:
        """A plain DTensor would take the value's dtype and shape, and keep its own values."""
        if not isinstance(value, DTensor):
            raise _cannot_take_whole(vars(self)[ORIGIN_KEY])
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]
        self._local_tensor, self._spec = value._local_tensor.detach(), value._spec

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        with _as_plain_dtensor(), _outside_inference_mode([self]):
            _note_use(self)
            return _marked(super().redistribute(*args, **kwargs), origin_of(self))

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        whole = self.redistribute(placements=[Replicate()] * self.device_mesh.ndim)
        return whole.to_local(grad_placements=grad_placements)  # type: ignore[no-any-return]

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        with _as_plain_dtensor(), _outside_inference_mode([self]):
            _note_use(self)
            copied = [dim for dim, one in enumerate(self.placements) if one.is_replicate()]
            has_gradient = torch.is_grad_enabled() and self.requires_grad
            if grad_placements is not None or not (copied and has_gradient):
                return super().to_local(grad_placements=grad_placements)
            # Each copy gets its own rank's gradient. The backward of redistribute adds them up.
            summed = [Partial() if one.is_replicate() else one for one in self.placements]
            local = (
                super().redistribute(placements=self.placements).to_local(grad_placements=summed)
            )
        copies = math.prod(self.device_mesh.size(dim) for dim in copied)
        scale = vars(self)[ORIGIN_KEY].gradient_scale(copies)
        local.register_hook(lambda gradient: None if gradient is None else gradient * scale)
        return local.view_as(local)  # so that the caller's hooks see the gradient unscaled

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _unmarked(self):
            copy = self.__deepcopy__(memo)
        return _marked(copy, origin_of(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _unmarked(self):
            return self.__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> Any:  # type: ignore[override]
        with _as_plain_dtensor():
            return DTensor.__repr__(self)


optimizer._foreach_supported_types.append(GatheringDTensor)
_foreach_utils._foreach_supported_types.append(GatheringDTensor)


def mark(tensor: DTensor, origin: Origin) -> None:
    tensor.__class__ = GatheringDTensor
    vars(tensor)[ORIGIN_KEY] = origin


def _marked(value: Any, origin: Origin | None) -> Any:
    if type(value) is DTensor and origin is not None:
        mark(value, origin)
    return value


@contextlib.contextmanager
def _unmarked(tensor: DTensor) -> Iterator[None]:
    attributes = vars(tensor)
    tensor.__class__ = DTensor
    tensor.__dict__ = {key: value for key, value in attributes.items() if key != ORIGIN_KEY}
    try:
        yield
    finally:
        tensor.__class__, tensor.__dict__ = GatheringDTensor, attributes


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)


def _in_custom_function() -> bool:
    """Its forward is the one place where autograd turns forward-mode gradients off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _follow_flags(tensor: DTensor) -> None:
    """While a unit stays gathered, a script may hold both forms of a parameter, and set either."""
    if (origin := origin_of(tensor)) and (unit := origin.unit):
        unit.follow_flags()


def _note_use(tensor: DTensor) -> None:
    is_trained = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    if is_trained and (torch.is_grad_enabled() or _in_custom_function()):
        vars(tensor)[ORIGIN_KEY].expect_gradient(tensor)


def _written(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    return list(_tensors_in(args[:1] if in_place else [kwargs.get("out")]))


def _only_reads(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return name not in _READ_NO_VALUES and not _written(name, args, kwargs)


def _is_partial(value: object) -> bool:
    return isinstance(value, GatheringDTensor) and any(one.is_partial() for one in value.placements)


def _reduced(tensor: GatheringDTensor) -> Any:
    return tensor.redistribute(
        placements=[Replicate() if one.is_partial() else one for one in tensor.placements]
    )


def _needs_whole(
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: list[torch.Tensor],
    plain: list[torch.Tensor],
) -> bool:
    if name in _MAKE_NEW_VALUES:  # a fused loss makes room for the weight's gradient
        return _in_custom_function()
    if not plain or name in _READ_NO_VALUES:
        return False
    if written := _written(name, args, kwargs):
        # What is written to a gathered copy would be lost.
        return not any(isinstance(tensor, DTensor) for tensor in written)
    if any(tensor.ndim > 0 for tensor in plain):
        return True
    # A scalar is a setting, such as a rate, unless it is the loss or meets a term of the loss.
    return torch.is_grad_enabled() and any(
        (tensor.ndim == 0 or _is_partial(tensor)) and tensor.requires_grad for tensor in tensors
    )


def _run_on_whole(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], plain: list[torch.Tensor]
) -> Any:
    partner = next((tensor.dtype for tensor in plain if tensor.is_floating_point()), None)

    def whole(tensor: DTensor) -> torch.Tensor:
        if tensor.device.type != tensor.device_mesh.device_type:  # offloaded
            tensor = tensor.to(tensor.device_mesh.device_type)  # type: ignore[assignment]
        gathered, origin = tensor.full_tensor(), origin_of(tensor)
        if origin and origin.compute_dtype and gathered.is_floating_point():
            return gathered.to(partner or origin.compute_dtype)
        return gathered

    args, kwargs = tree_map_only(DTensor, whole, (args, kwargs))
    return func(*args, **kwargs)


def _run_on_shards(
    name: str,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: list[torch.Tensor],
    plain: list[torch.Tensor],
) -> Any:
    ours = [tensor for tensor in tensors if isinstance(tensor, GatheringDTensor)]
    origin = origin_of(ours[0]) if ours else None
    with _as_plain_dtensor():
        try:
            with _outside_inference_mode(ours):
                result = func(*args, **kwargs)
        except RuntimeError as error:
            if origin is None or not any(tensor.ndim > 0 for tensor in plain):
                raise
            raise _cannot_take_whole(origin) from error
        # Inference mode hides a custom function, whose new tensor then needs a name for its error.
        is_unrelated = name in _MAKE_NEW_VALUES and not torch.is_inference_mode_enabled()
        if is_unrelated or name in _ASSIGNMENTS:
            return result
        fresh = [new for new in _tensors_in([result]) if not any(new is old for old in tensors)]
        for tensor in ours if any(new.requires_grad for new in fresh) else ():
            _note_use(tensor)
        for new in fresh:
            _marked(new, origin)
    return result


def _cannot_take_whole(origin: Origin) -> InputError:
    return InputError(
        f"{origin.name} is sharded, so it cannot take a whole tensor's values: cut that with "
        "torch.distributed.tensor.distribute_tensor first, or make the change before fully_shard"
    )


@contextlib.contextmanager
def _outside_inference_mode(tensors: list[GatheringDTensor]) -> Iterator[None]:
    """In it, DTensor cannot make a view of a tensor that was made outside."""
    if torch.is_inference_mode_enabled() and not any(t.is_inference() for t in tensors):
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


def _check_not_differentiated(outputs: Any, inputs: Any) -> None:
    """Autograd knows only the whole parameter of a call, and would find no path to its shard."""
    asked = {origin_of(tensor) for tensor in _tensors_in([inputs]) if isinstance(tensor, DTensor)}
    nodes = [tensor.grad_fn for tensor in _tensors_in([outputs])] if asked - {None} else []
    seen = set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if not isinstance(leaf, DTensor) and (origin := origin_of(leaf)) and origin in asked:
            raise InputError(
                f"{origin.name} is sharded, so it cannot be among the inputs of autograd.grad() or "
                "backward(): call backward() with none, and read its .grad"
            )
