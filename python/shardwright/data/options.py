"""The settings that decide which tokens a data file becomes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from shardwright.errors import InputError

TrainOn = Literal["assistant", "last", "all"]
Overlong = Literal["truncate", "drop", "split", "error"]


@dataclass(frozen=True)
class DataOptions:
    model_dir: Path
    """A local folder. One without a tokenizer serves for token-id rows."""
    vocab_size: int
    max_length: int
    chat_template: str | None = None
    """A Jinja file's path or the template's text. None is the tokenizer's own."""
    train_on: TrainOn = "assistant"
    overlong: Overlong | None = None
    """None splits text rows and truncates the others."""

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise InputError(
                f"--seq-len is {self.max_length}, but a sequence needs an input and a target. "
                "Give 2 or more."
            )
        _check_choice("--train-on", self.train_on, get_args(TrainOn))
        if self.overlong is not None:
            _check_choice("--overlong", self.overlong, get_args(Overlong))


def _check_choice(flag: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{flag} is {value!r}. Give one of: {', '.join(choices)}.")
