"""What Megatron saves beside tensors: its arguments, its iteration and Adam's step."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwright.errors import InputError
from shardwright.importing.accounting import CHECK_MODEL, OptimizerError
from shardwright.importing.archive import Span, read_value
from shardwright.importing.inert import fields
from shardwright.importing.source import as_count
from shardwright.importing.store import Store

_COMMON = "common_state/shard_0_1"  # from 0.19; a file of its own before
_RANK_OPTIMIZER = re.compile(r".*optimizer\.distributed\.dp_group_idx_\d+\.optimizer/shard_.*")

# Arguments that change the mathematics but no shape, with the value that our models imply.
_REQUIRED_ARGUMENTS = {
    "apply_layernorm_1p": False,
    "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "qk_l2_norm": False,
    "rotary_interleaved": False,
    "rotary_percent": 1.0,
    "normalization": "RMSNorm",
    "swiglu": True,
}


class MegatronRun:
    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._common = fields(self._read_common())
        self._arguments = fields(self._common.get("args"))

    def step(self) -> int:
        """The iteration, which includes skipped updates; failing that, Adam's count."""
        iteration = as_count(self._common.get("iteration"))
        if iteration is not None:
            return iteration
        if match := re.fullmatch(r"iter_(\d+)", self._folder.resolve().name):
            return int(match[1])
        return max(self._adam_steps(), default=0)

    def adam_step(self) -> int:
        steps = self._adam_steps()
        if len(steps) != 1:
            found = f"the steps {sorted(steps)}" if steps else "no step"
            raise OptimizerError(f"the optimizer's groups have {found}, where one is needed")
        return steps.pop()

    def check_model(self, config: Any) -> None:
        """Refuses differences that the shapes hide, if the checkpoint has its arguments."""
        heads = {"num_attention_heads": config.num_attention_heads}
        if self._arguments.get("group_query_attention"):
            heads["num_query_groups"] = config.num_key_value_heads
        for name, value in (heads | _REQUIRED_ARGUMENTS).items():
            if self._differs(name, value):
                mend = CHECK_MODEL if name in heads else "Import cannot convert such a model"
                raise InputError(
                    f"Megatron trained with {name} = {self._arguments[name]}, but the model has "
                    f"{value}. {mend}."
                )

    def notes(self, config: Any) -> list[str]:
        """Settings that one may change on purpose, and the place in the data."""
        theta = config.rope_parameters["rope_theta"]
        notes = [
            f"Megatron trained with {name} = {self._arguments[name]}, but config.json has {value}"
            for name, value in (("rotary_base", theta), ("norm_epsilon", config.rms_norm_eps))
            if self._differs(name, value)
        ]
        if samples := as_count(self._arguments.get("consumed_train_samples")):
            notes.append(f"the run had read {samples} samples (train --skip-samples {samples})")
        return notes

    def _differs(self, name: str, value: Any) -> bool:
        return self._arguments.get(name) not in (None, value)

    def _read_common(self) -> Any:
        if _COMMON in self._store.objects:
            match self._store.value(_COMMON):
                case [common]:
                    return common
        path = self._folder / "common.pt"
        return read_value(Span.whole(path), "the common state") if path.is_file() else None

    def _adam_steps(self) -> set[int]:
        saved = [self._common.get("optimizer")]
        saved += map(self._store.value, filter(_RANK_OPTIMIZER.fullmatch, self._store.objects))
        steps = set(_steps_in(saved))
        return steps - {0} or steps  # fused optimizers leave a group without parameters at 0


def _steps_in(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    for key, item in fields(value).items():
        if key in ("step", "common_step") and (step := as_count(item)) is not None:
            yield step
        elif isinstance(item, dict | list):
            yield from _steps_in(item)
