"""What decides a step's speed and memory."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from shardwright.train.settings.section import Section, flag

_flag = partial(flag, "Speed and memory")


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Section):
    dtype: Annotated[
        Literal["auto", "fp32", "bf16", "fp8"], _flag("Of compute; auto is bf16 on CUDA.")
    ] = "auto"
    state_dtype: Annotated[
        Literal["fp32", "bf16"], _flag("Of master weights, gradients and AdamW's moments.")
    ] = "fp32"
    micro_batch: Annotated[
        int | None, _flag("Sequences in one pass on one rank. Default: by length.", min=1)
    ] = None
    recompute: Annotated[
        Literal["auto", "none", "selective", "full"],
        _flag("Rerun in backward: selective, the cheap operators; full, each layer."),
    ] = "auto"
    offload: Annotated[
        Literal["auto", "none", "optimizer", "all"],
        _flag("Keep in host memory: AdamW's moments, or weights and gradients too."),
    ] = "auto"
    reshard_after_forward: Annotated[
        bool, _flag("Free each unit after forward and gather it again for backward.")
    ] = True
    sub_modules_to_wrap: Annotated[
        list[str] | None,
        _flag("Units: DecoderLayer (default), Attention, MLP, Embedding, Head."),
    ] = None
    cuda_graphs: Annotated[
        bool, _flag("Replay steps of a repeated shape as one CUDA graph.", "--cuda-graphs")
    ] = False
