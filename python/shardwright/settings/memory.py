"""What decides a step's speed and memory."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from shardwright.errors import InputError
from shardwright.settings.section import Section, flag, flag_of

_flag = partial(flag, "Speed and memory")

_BYTES_IN = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Section):
    dtype: Annotated[
        Literal["auto", "fp32", "bf16", "fp8"],
        _flag("Of compute; auto is bf16 on a GPU that has it."),
    ] = "auto"
    state_dtype: Annotated[
        Literal["fp32", "bf16"], _flag("Of master weights, gradients and AdamW's moments.")
    ] = "fp32"
    micro_batch: Annotated[
        int | None,
        _flag("Sequences that a rank runs at once. Default: the fastest that fits.", min=1),
    ] = None
    recompute: Annotated[
        Literal["auto", "none", "selective", "full"],
        _flag("Activation checkpointing: selective, the cheap operators; full, each layer."),
    ] = "auto"
    offload: Annotated[
        Literal["auto", "none", "optimizer", "all"],
        _flag("Keep in host memory: AdamW's moments, or weights and gradients too."),
    ] = "auto"
    offload_activations: Annotated[
        bool | None,
        _flag("With full recompute, layers' inputs wait in host memory. Default: if it must."),
    ] = None
    tiled_mlp: Annotated[
        bool | None,
        _flag("Run each MLP on an eighth of the tokens at a time. Default: if it must."),
    ] = None
    reshard_after_forward: Annotated[
        bool | None,
        _flag("Free each unit after forward and gather it again for backward. Default: by memory."),
    ] = None
    defer_reduction: Annotated[
        bool | None,
        _flag("Keep whole gradients, and reduce them once a step. Default: on GPUs, by memory."),
    ] = None
    gpu_memory: Annotated[
        str | None, _flag("Of one GPU, such as 40GiB. Default: all that it has.", metavar="SIZE")
    ] = None
    host_memory: Annotated[
        str | None, _flag("Of one host, for all its ranks. Default: all it allows.", metavar="SIZE")
    ] = None
    sub_modules_to_wrap: Annotated[
        list[str] | None,
        _flag("Units: DecoderLayer (default), Attention, MLP, Embedding, Head."),
    ] = None
    attention: Annotated[
        Literal["auto", "measure", "cudnn", "flash", "flash3", "aten"],
        _flag("Its kernel. measure times those that fit each new shape, and keeps the fastest."),
    ] = "auto"
    cuda_graphs: Annotated[bool, _flag("Replay the micro-batches of a step as one CUDA graph.")] = (
        False
    )
    share_prompts: Annotated[
        bool, _flag("Compute a prompt once for all the answers that one loss compares.")
    ] = True
    tune: Annotated[bool, _flag("Time the choices of kernels on this GPU, in the first steps.")] = (
        False
    )

    def stated_bytes(self, name: Literal["gpu_memory", "host_memory"]) -> int | None:
        if (text := getattr(self, name)) is None:
            return None
        match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([mgt]i?b)", text.lower())
        count = int(float(match[1]) * _BYTES_IN[match[2]]) if match else 0
        if not 0 < count < 2**62:
            raise InputError(f"{flag_of(name)} is {text!r}: give a size such as 80GB or 512MiB")
        return count

    def check(self) -> None:
        super().check()
        self.stated_bytes("gpu_memory")
        self.stated_bytes("host_memory")
        if self.cuda_graphs and self.offload == "all":
            raise InputError(
                "--cuda-graphs cannot record --offload all, which waits for the host: give "
                "--offload optimizer, or leave out --cuda-graphs"
            )
