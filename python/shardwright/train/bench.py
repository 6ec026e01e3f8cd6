"""`shardwright bench`: the trainer's own steps, on random weights and tokens, storing nothing."""

import json
import random
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from shardwright.data import DataOptions, TokenFile, prepare
from shardwright.train.dataset import Data
from shardwright.train.display import Display
from shardwright.train.job import make_job
from shardwright.train.model import Model, check_length, open_model
from shardwright.train.ranks import Event, run_ranks
from shardwright.train.run import place_and_check
from shardwright.train.settings import Settings

_DEFAULT_STEPS, _DEFAULT_SEQ_LEN, _WARM_UP_STEPS = 10, 1024, 2


def bench(settings: Settings) -> None:
    settings = replace(
        settings,
        steps=settings.steps or _DEFAULT_STEPS,
        from_scratch=True,
        out=None,
        resume_from=None,
        weights_only=False,
    )
    steps: list[Event] = []
    with TemporaryDirectory() as assets, TemporaryDirectory() as scratch, Display() as display:
        model = open_model(settings, Path(assets))
        placement = place_and_check(settings, model, display)
        seq_len = settings.seq_len or min(_DEFAULT_SEQ_LEN, model.facts["max_positions"])
        check_length(model, seq_len)
        data = Data(_random_tokens(settings, model, seq_len, Path(scratch)), None, seq_len)

        def listen(event: Event) -> None:
            display(event)
            if event["event"] == "step":
                steps.append(event)

        run_ranks(make_job(settings, model, data, placement), placement, listen)
    if steps:
        print(json.dumps(_summary(steps)))


def _random_tokens(settings: Settings, model: Model, seq_len: int, scratch: Path) -> TokenFile:
    vocabulary = range(model.facts["vocab_size"])
    generator = random.Random(settings.seed)
    rows = scratch / "random.jsonl"
    with rows.open("w") as file:
        for _ in range(settings.global_batch):
            print(json.dumps({"input_ids": generator.choices(vocabulary, k=seq_len)}), file=file)
    return prepare([str(rows)], DataOptions(scratch, len(vocabulary), seq_len), cache_dir=scratch)


def _summary(steps: list[Event]) -> dict[str, float]:
    timed = steps[min(_WARM_UP_STEPS, len(steps) - 1) :]
    step_s = median(step["step_s"] for step in timed)
    return {
        "step_s": step_s,
        "tokens_per_s": timed[0]["input_tokens"] / step_s,
        "peak_memory_bytes": steps[-1]["peak_memory_bytes"],
    }
