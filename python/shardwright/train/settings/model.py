"""Which model a run starts from."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from shardwright.train.settings.section import Section, flag

_flag = partial(flag, "Model")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Section):
    model: Annotated[str | None, _flag("A hub name or a folder.")] = None
    revision: Annotated[str | None, _flag("The hub branch, tag or commit.")] = None
    from_scratch: Annotated[
        bool, _flag("Start from random weights; needs only config.json.", "--from-scratch")
    ] = False
    rope_scaling: Annotated[
        str | None, _flag("Replace the model's RoPE scaling: TYPE:FACTOR, or JSON.")
    ] = None
