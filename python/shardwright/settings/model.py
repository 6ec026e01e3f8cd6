"""Which model a run starts from."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from shardwright.errors import InputError
from shardwright.settings.section import Section, flag

_flag = partial(flag, "Model")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Section):
    model: Annotated[str | None, _flag("A hub name, a folder, or a path such as s3://...")] = None
    revision: Annotated[str | None, _flag("The hub branch, tag or commit.")] = None
    implementation: Annotated[
        Literal["auto", "native", "transformers"],
        _flag("Whose forward runs; auto is native where there is code for the family."),
    ] = "auto"
    trust_remote_code: Annotated[bool, _flag("Run the Python files that come with the model.")] = (
        False
    )
    from_scratch: Annotated[bool, _flag("Start from random weights; needs only config.json.")] = (
        False
    )
    rope_scaling: Annotated[
        str | None, _flag("Replace the model's RoPE scaling: TYPE:FACTOR, or JSON.")
    ] = None
    add_tokens: Annotated[
        list[str] | None, _flag("New special tokens, whose rows are trained under LoRA too.")
    ] = None
    export_dtype: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        _flag("Of exported weights; auto is the model's own, and fp32 for an adapter."),
    ] = "auto"

    def check(self) -> None:
        super().check()
        if not all(token.strip() for token in self.add_tokens or ()):
            raise InputError("--add-tokens has a blank token: give each one some text")
