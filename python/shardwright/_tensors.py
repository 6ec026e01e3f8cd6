"""Treats a DTensor and a plain tensor alike."""

import torch
from torch.distributed.tensor import DTensor


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, sharing its memory."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def shard_rows(rows: int, rank: int, ranks: int) -> slice:
    """The rows that `rank` owns, as Shard(0) cuts them. The last ranks may own none."""
    most = -(-rows // ranks)
    return slice(min(rows, most * rank), min(rows, most * (rank + 1)))


def own_rows(tensor: DTensor) -> slice:
    """This rank's rows of a DTensor that is cut along dimension 0 by its mesh's last dimension."""
    mesh = tensor.device_mesh
    last = mesh.ndim - 1
    return shard_rows(tensor.shape[0], mesh.get_local_rank(last), mesh.size(last))
