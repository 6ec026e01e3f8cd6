"""Writes safetensors files a tensor at a time, which the safetensors package cannot."""

import json
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_SLICE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read only when its turn comes, and then converted to `dtype`."""

    name: str
    shape: Sequence[int]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_safetensors(path: Path, tensors: Sequence[LazyTensor], metadata: dict[str, str]) -> None:
    # The format allows no padding, so only this order aligns every tensor.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    with path.open("wb") as file:
        file.write(_header(tensors, metadata))
        for tensor in tensors:
            _write_values(file.write, tensor)


def _header(tensors: Sequence[LazyTensor], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for tensor in tensors:
        entries[tensor.name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _write_values(write: Callable[[memoryview], object], tensor: LazyTensor) -> None:
    if tensor.nbytes == 0:
        return
    for values in tensor.read().reshape(-1).split(_SLICE_ELEMENTS):
        write(values.to(tensor.dtype).view(torch.uint8).numpy().data)
