"""Checkpoints, and what a run resumes from."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from shardwright.errors import InputError
from shardwright.settings.section import Section, flag

_flag = partial(flag, "Saving and resuming")


@dataclass(frozen=True, kw_only=True)
class SavingSettings(Section):
    out: Annotated[Path | None, _flag("The run's folder. The same command resumes it.")] = None
    save_every: Annotated[str, _flag("Steps, or a time such as 30m; 0 is off.")] = "30m"
    keep: Annotated[int, _flag("How many checkpoints stay; 0 keeps all.", min=0)] = 3
    keep_every: Annotated[int, _flag("Also save and keep multiples of this step.", min=0)] = 0
    optimizer_layout: Annotated[
        Literal["dp_reshardable", "fully_sharded_model_space", "fully_reshardable"],
        _flag("How optimizer state lies in the files.", metavar="LAYOUT"),
    ] = "dp_reshardable"
    stop_after: Annotated[int | None, _flag("Save and exit 0 after this step.", min=0)] = None
    time_limit: Annotated[str | None, _flag("Save and exit 75 after this time, such as 3h50m.")] = (
        None
    )
    resume_from: Annotated[Path | None, _flag("A checkpoint or run to start from.")] = None
    weights_only: Annotated[bool, _flag("Take only its weights, and start at step 0.")] = False
    skip_samples: Annotated[int | None, _flag("Start this many sequences in.", min=0)] = None
    allow_change: Annotated[
        list[str] | None, _flag("Resume although this setting has changed.")
    ] = None

    def check(self) -> None:
        super().check()
        if self.weights_only and self.resume_from is None:
            raise InputError("--weights-only needs a checkpoint: give it with --resume-from")
