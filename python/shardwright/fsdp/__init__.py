"""PyTorch's FSDP2 interface on the C++ engine. docs/drop-in.md says what it supports."""

from shardwright.fsdp.api import fully_shard
from shardwright.fsdp.auto import auto_shard
from shardwright.fsdp.fresh_weights import materialize
from shardwright.fsdp.module import is_sharded

__all__ = ["auto_shard", "fully_shard", "is_sharded", "materialize"]
