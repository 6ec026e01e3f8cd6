"""`shardwright train`, from settings to the exported model."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from shardwright.data import DataOptions, prepare
from shardwright.data.tokenizer import read_template
from shardwright.errors import InputError, Stopped
from shardwright.train.display import Display
from shardwright.train.job import Data, check_mesh, learning_rate, make_job
from shardwright.train.launch import Placement, place
from shardwright.train.model import Model, check_length, open_model
from shardwright.train.ranks import run_ranks
from shardwright.train.settings import Settings, required

_SHORTEST_DEFAULT, _LONGEST_DEFAULT = 128, 4096


def train(settings: Settings) -> None:
    started = time.monotonic()
    out = required(settings.out, "out")
    required(settings.data, "data")
    if settings.resume_from is not None and not settings.resume_from.is_dir():
        raise InputError(f"--resume-from {settings.resume_from} is no folder: check the path")
    with TemporaryDirectory(prefix="shardwright-assets-") as scratch, Display() as display:
        model = open_model(settings, Path(scratch))
        placement = place_and_check(settings, model, display)
        data = _prepare_data(settings, model, display)
        job = make_job(settings, model, data, placement)
        if limit := job["run"]["time_limit_seconds"]:  # it counts from the command's start
            job["run"]["time_limit_seconds"] = max(limit - (time.monotonic() - started), 1e-9)
        display.say(
            f"steps of {settings.global_batch} sequences of up to {data.seq_len} tokens, "
            f"at a peak rate of {learning_rate(settings, model):g}, "
            f"in {job['model']['dtype']} on {placement.device}"
        )
        try:
            events = run_ranks(job, placement, display)
        except Stopped:
            raise Stopped(f"stopped and saved in {out}: the same command resumes the run") from None
    if "plan" not in events:  # only the first machine hears of the steps
        return
    if display.steps_done == events["plan"]["total_steps"]:
        display.say(
            f"finished: the {'adapter' if model.lora.rank else 'model'} is in {out / 'final'}"
        )
    else:
        display.say(f"saved after step {display.steps_done}: without --stop-after the run goes on")


def place_and_check(settings: Settings, model: Model, display: Display) -> Placement:
    placement = place(settings, model.machine)
    check_mesh(settings, placement.ranks)
    if placement.shares_gpus:
        display.warn(f"{placement.nproc} ranks share {model.machine['gpus']} GPU(s), which is slow")
    return placement


def _prepare_data(settings: Settings, model: Model, display: Display) -> Data:
    positions = model.facts["max_positions"]
    limit = settings.seq_len or min(positions, _LONGEST_DEFAULT)
    check_length(model, limit)
    options = DataOptions(
        model_dir=model.folder,
        vocab_size=model.facts["vocab_size"],
        max_length=limit,
        chat_template=settings.chat_template,
        train_on=settings.train_on,
        overlong=settings.overlong,
    )
    tokens = prepare(settings.data or (), options)
    display.show_counts("--data", tokens.counts)
    evaluation = None
    if settings.eval_data:
        evaluation = prepare(settings.eval_data, options, flag="--eval-data")
        display.show_counts("--eval-data", evaluation.counts)
    if tokens.counts.longest > positions and not settings.rope_scaling:
        display.warn(f"rows are longer than the model's {positions} positions: see --rope-scaling")

    model.assets.add_stop_ids(list(tokens.stop_ids))
    if template := read_template(settings.chat_template):
        model.assets.set_chat_template(template)
    fitted = max(_SHORTEST_DEFAULT, 1 << (tokens.counts.longest - 1).bit_length())
    return Data(tokens, evaluation, settings.seq_len or min(limit, fitted))
