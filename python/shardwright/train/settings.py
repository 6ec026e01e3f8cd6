"""The settings of a run. Each field is a flag and a key of the YAML file."""

import math
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shardwright.errors import InputError


def _flag(section: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=section, **limits)


_MODEL, _DATA, _STEPS = "Model", "Data", "Optimizer"
_LORA, _RANKS, _SAVES = "LoRA", "Ranks and memory", "Saving and resuming"

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Annotated[str | None, _flag(_MODEL, "A hub name or a folder.")] = None
    revision: Annotated[str | None, _flag(_MODEL, "The hub branch, tag or commit.")] = None
    from_scratch: Annotated[
        bool, _flag(_MODEL, "Start from random weights; needs only config.json.", "--from-scratch")
    ] = False
    rope_scaling: Annotated[
        str | None, _flag(_MODEL, "Replace the model's RoPE scaling: TYPE:FACTOR, or JSON.")
    ] = None

    data: Annotated[list[str] | None, _flag(_DATA, "JSONL files, folders or globs.")] = None
    eval_data: Annotated[list[str] | None, _flag(_DATA, "The same, for evaluation.")] = None
    eval_every: Annotated[int, _flag(_DATA, "Steps; 0 evaluates only at the end.", min=0)] = 0
    chat_template: Annotated[str | None, _flag(_DATA, "A Jinja file, in place of the model's.")] = (
        None
    )
    train_on: Annotated[
        Literal["assistant", "last", "all"], _flag(_DATA, "Which turns of a chat are targets.")
    ] = "assistant"
    overlong: Annotated[
        Literal["truncate", "drop", "split", "error"] | None,
        _flag(_DATA, "For rows over --seq-len. Default: split text, truncate the rest."),
    ] = None
    seq_len: Annotated[
        int | None,
        _flag(_DATA, "Tokens in a sequence. Default: fits the longest row, to 4096.", min=2),
    ] = None
    global_batch: Annotated[int, _flag(_DATA, "Sequences in a step, over all ranks.", min=1)] = 8
    pack: Annotated[bool, _flag(_DATA, "Put several rows in one sequence.")] = True
    shuffle: Annotated[bool, _flag(_DATA, "Shuffle each epoch.")] = True
    seed: Annotated[int, _flag(_DATA, "Of the order and of new weights.", min=0, max=2**63 - 1)] = 0

    steps: Annotated[int | None, _flag(_STEPS, "The run's length; goes on over epochs.", min=1)] = (
        None
    )
    epochs: Annotated[float | None, _flag(_STEPS, "Its length without --steps. Default: 3.")] = None
    lr: Annotated[
        float | None, _flag(_STEPS, "The peak rate. Default: from the model's width.", min=0)
    ] = None
    lr_schedule: Annotated[
        Literal["cosine", "linear", "constant"], _flag(_STEPS, "The decay after the warm-up.")
    ] = "cosine"
    min_lr: Annotated[float, _flag(_STEPS, "Where the decay ends.", min=0)] = 0.0
    warmup_steps: Annotated[int | None, _flag(_STEPS, "Default: 3% of the steps.", min=0)] = None
    warmup_ratio: Annotated[float | None, _flag(_STEPS, "The same, as a share.", min=0, max=1)] = (
        None
    )
    weight_decay: Annotated[float, _flag(_STEPS, "For matrices, not norms or biases.", min=0)] = 0.0
    betas: Annotated[tuple[float, float], _flag(_STEPS, "AdamW's two.")] = (0.9, 0.999)
    adam_eps: Annotated[float, _flag(_STEPS, "AdamW's epsilon.")] = 1e-8
    clip: Annotated[float, _flag(_STEPS, "The largest gradient norm; 0 is off.", min=0)] = 1.0
    max_bad_steps: Annotated[
        int, _flag(_STEPS, "This many non-finite steps in a row end the run.", min=1)
    ] = 5

    lora_rank: Annotated[int | None, _flag(_LORA, "Train adapters of this rank.", min=0)] = None
    lora_alpha: Annotated[float | None, _flag(_LORA, "Default: twice the rank.", min=0)] = None
    lora_dropout: Annotated[float | None, _flag(_LORA, "On the adapters' input.", min=0)] = None
    lora_targets: Annotated[
        list[str] | None, _flag(_LORA, "Layer names. Default: every linear layer but the head.")
    ] = None
    adapter: Annotated[Path | None, _flag(_LORA, "A PEFT adapter's folder to go on from.")] = None

    nproc: Annotated[
        int | None, _flag(_RANKS, "Ranks on this machine. Default: one per GPU, else 1.", min=1)
    ] = None
    nnodes: Annotated[int, _flag(_RANKS, "Machines; run the command on each.", min=1)] = 1
    node_rank: Annotated[int | None, _flag(_RANKS, "This machine's number.", min=0)] = None
    rdzv_endpoint: Annotated[str | None, _flag(_RANKS, "HOST:PORT of the first machine.")] = None
    timeout: Annotated[float, _flag(_RANKS, "Seconds to wait for another rank.", min=1)] = 600.0
    device: Annotated[Device, _flag(_RANKS, "auto is cuda if there is a GPU.")] = "auto"
    dtype: Annotated[
        Literal["auto", "fp32", "bf16"], _flag(_RANKS, "Of compute; auto is bf16 on CUDA.")
    ] = "auto"
    replicas: Annotated[int, _flag(_RANKS, "Copies of the sharded model.", min=1)] = 1
    context_parallel: Annotated[int, _flag(_RANKS, "Ranks that share a sequence.", min=1)] = 1
    micro_batch: Annotated[
        int | None, _flag(_RANKS, "Sequences in one pass on one rank. Default: by length.", min=1)
    ] = None
    recompute: Annotated[
        Literal["auto", "none", "full"], _flag(_RANKS, "full reruns each layer in backward.")
    ] = "auto"
    reshard_after_forward: Annotated[
        bool, _flag(_RANKS, "Free each unit after forward and gather it again for backward.")
    ] = True
    reduce: Annotated[
        Literal["auto", "sum", "exchange"], _flag(_RANKS, "auto is exchange on CPU, sum on CUDA.")
    ] = "auto"
    sub_modules_to_wrap: Annotated[
        list[str] | None,
        _flag(_RANKS, "Units: DecoderLayer (default), Attention, MLP, Embedding, Head."),
    ] = None

    out: Annotated[Path | None, _flag(_SAVES, "The run's folder. The same command resumes it.")] = (
        None
    )
    save_every: Annotated[str, _flag(_SAVES, "Steps, or a time such as 30m; 0 is off.")] = "30m"
    keep: Annotated[int, _flag(_SAVES, "How many checkpoints stay; 0 keeps all.", min=0)] = 3
    keep_every: Annotated[
        int, _flag(_SAVES, "Also save and keep multiples of this step.", min=0)
    ] = 0
    optimizer_layout: Annotated[
        Literal["dp_reshardable", "fully_sharded_model_space", "fully_reshardable"],
        _flag(_SAVES, "How optimizer state lies in the files.", metavar="LAYOUT"),
    ] = "dp_reshardable"
    stop_after: Annotated[int | None, _flag(_SAVES, "Save and exit 0 after this step.", min=0)] = (
        None
    )
    time_limit: Annotated[
        str | None, _flag(_SAVES, "Save and exit 75 after this time, such as 3h50m.")
    ] = None
    resume_from: Annotated[Path | None, _flag(_SAVES, "A checkpoint or run to start from.")] = None
    weights_only: Annotated[
        bool, _flag(_SAVES, "Take only its weights, and start at step 0.", "--weights-only")
    ] = False
    skip_samples: Annotated[int | None, _flag(_SAVES, "Start this many sequences in.", min=0)] = (
        None
    )
    allow_change: Annotated[
        list[str] | None, _flag(_SAVES, "Resume although this setting has changed.")
    ] = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{flag_of(field.name)} is {value}: give a finite number")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"--betas is {self.betas}: give two numbers from 0 to below 1")
        for name in ("epochs", "adam_eps"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise InputError(f"{flag_of(name)} is {value}: give a number above 0")
        if (self.lora_dropout or 0) >= 1:
            raise InputError(f"--lora-dropout is {self.lora_dropout}: give a rate below 1")
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise InputError("--warmup-steps and --warmup-ratio say the same: give one of them")
        if self.weights_only and self.resume_from is None:
            raise InputError("--weights-only needs a checkpoint: give it with --resume-from")
        if self.eval_every and not self.eval_data:
            raise InputError("--eval-every needs something to evaluate: give --eval-data")


def flag_of(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def required(value: Any, field_name: str) -> Any:
    if not value:
        raise InputError(f"{flag_of(field_name)} is missing: give it, or put it in --config")
    return value


def parse_seconds(text: str, flag: str) -> float:
    """Reads 90, 90s, 30m or 3h50m."""
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
    part = r"(\d+(?:\.\d+)?)([smhd]|$)"
    if not re.fullmatch(f"(?:{part})+", text):
        raise InputError(f"{flag} is {text!r}: give a number, or a time such as 45s, 30m or 3h50m")
    return sum(float(count) * units[unit] for count, unit in re.findall(part, text))
