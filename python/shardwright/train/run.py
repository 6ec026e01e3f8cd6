"""`shardwright train`, from settings to the exported model."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from shardwright.errors import InputError, Stopped
from shardwright.records.recorder import Recorder
from shardwright.records.resolved import resolve
from shardwright.train.dataset import prepare_data
from shardwright.train.display import Display
from shardwright.train.job import check_mesh, learning_rate, make_job
from shardwright.train.launch import Placement, place
from shardwright.train.model import Model, open_model
from shardwright.train.ranks import run_ranks
from shardwright.train.settings import Settings, required


def train(settings: Settings) -> None:
    started = time.monotonic()
    out = required(settings.out, "out")
    required(settings.data, "data")
    # Several hosts check this when they meet, so that all hear which one lacks it.
    if settings.resume_from and settings.host_range == (1, 1) and not settings.resume_from.is_dir():
        raise InputError(f"--resume-from {settings.resume_from} is no folder: check the path")
    with TemporaryDirectory(prefix="shardwright-assets-") as scratch, Display() as display:
        model = open_model(settings, Path(scratch))
        placement = place_and_check(settings, model, display)
        data = prepare_data(settings, model, display)
        job = make_job(settings, model, data, placement)
        display.say(
            f"steps of {settings.global_batch} sequences of up to {data.seq_len} tokens, "
            f"at a peak rate of {learning_rate(settings, model):g}, "
            f"in {job['model']['dtype']} on {placement.device}"
        )
        recorder = Recorder(out, resolve(settings, model, data, placement, job), display)
        try:
            events = run_ranks(job, placement, recorder, started)
        except Stopped as stop:
            saved = f"stopped and saved in {out}: the same command resumes the run"
            raise Stopped(str(stop) or saved) from None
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
