"""Evaluation, and what else tells how a run is going."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from shardwright.errors import InputError
from shardwright.settings.section import Section, flag

_flag = partial(flag, "Watching a run")

TRACKERS = ("tensorboard", "wandb", "mlflow")


@dataclass(frozen=True, kw_only=True)
class WatchingSettings(Section):
    keep_best: Annotated[bool, _flag("Keep the export with the lowest eval_loss as best/.")] = False
    patience: Annotated[
        int | None, _flag("Early stopping: end after this many evaluations with no gain.", min=1)
    ] = None
    sample_prompts: Annotated[
        Path | None, _flag("A file of prompts, which are answered at each evaluation.")
    ] = None
    sample_tokens: Annotated[int, _flag("The most tokens of each answer.", min=1)] = 64
    report_to: Annotated[
        list[str] | None, _flag("tensorboard (default), wandb, mlflow, or none.", metavar="TRACKER")
    ] = None
    run_name: Annotated[str | None, _flag("In W&B and MLflow. Default: that of --out.")] = None
    peak_tflops: Annotated[
        float | None, _flag("One rank's, for MFU and estimates. Default: the GPU's published one.")
    ] = None

    @property
    def trackers(self) -> list[str]:
        named = dict.fromkeys(self.report_to or ["tensorboard"])
        return [name for name in named if name != "none"]

    def check(self) -> None:
        super().check()
        if unknown := [name for name in self.trackers if name not in TRACKERS]:
            raise InputError(f"--report-to has {unknown[0]!r}: give {', '.join(TRACKERS)} or none")
        if self.peak_tflops is not None and self.peak_tflops <= 0:
            raise InputError(f"--peak-tflops is {self.peak_tflops}: give a number above 0")
