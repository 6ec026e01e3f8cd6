"""`shardwright train`, from settings to the exported model."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shardwright.base.json_files import read_object
from shardwright.base.remote import without_secrets
from shardwright.data.prompts import Prompts
from shardwright.errors import InputError, Stopped
from shardwright.launch.feed import Event
from shardwright.launch.placement import Placement, place
from shardwright.launch.ranks import build_tables, check_in_rank, run_ranks
from shardwright.launch.torch_log import quiet_torch
from shardwright.run.dataset import open_prompts, prepare_data
from shardwright.run.display import Display
from shardwright.run.frozen_model import add_frozen_model
from shardwright.run.inputs import Inputs
from shardwright.run.job import make_job
from shardwright.run.records.recorder import Recorder
from shardwright.run.records.resolved import resolve
from shardwright.run.records.trackers import check_installed
from shardwright.session.earlier import newest_checkpoint
from shardwright.session.lora import BASE_CONFIG_NAME, base_of, loading_advice
from shardwright.session.source import Model, open_model
from shardwright.settings import Settings, flag_of, required


def train(settings: Settings) -> None:
    started = time.monotonic()
    quiet_torch()  # tokenizing loads it
    out = required(settings.out, "out")
    required(settings.data, "data")
    check_installed(settings.trackers)
    # Several hosts check this when they meet, so that all hear which one lacks it.
    needs_source = settings.host_range == (1, 1) and not newest_checkpoint(out)
    if settings.resume_from and needs_source and not settings.resume_from.is_dir():
        raise InputError(f"--resume-from {settings.resume_from} is no folder: check the path")
    with TemporaryDirectory(prefix="shardwright-model-") as scratch, Display() as display:
        model = open_model(settings, Path(scratch), check_in_rank)
        display.say(model.notice())
        _warn_of_base(model, settings, display)
        placement = place_and_check(settings, model, display)
        data = prepare_data(settings, model, display)
        inputs = Inputs(settings, model, data)
        job = make_job(settings, model, data, placement)
        if prompts := open_prompts(settings, model, data):
            job |= {"prompts": prompts.ids, "sample_stop_ids": _stop_ids(model, prompts)}
        model.write_card(settings, _facts_for_card(settings, job))
        if frozen := add_frozen_model(job, settings, model, data):
            inputs.hold(frozen)
        unit = {"dpo": "pairs", "kto": "answers"}.get(settings.objective, "sequences")
        display.say(
            f"steps of {settings.global_batch} {unit} of up to {data.seq_len} tokens, "
            f"at a peak rate of {job['lr']:g}, "
            f"in {job['dtype']} on {placement.device}"
        )
        resolved = resolve(settings, model, data, placement, job)
        recorder = Recorder(out, resolved, display, settings.trackers, prompts)
        inputs.check_before_start()
        build_tables(job)
        events: dict[str, Event] = {}
        try:
            events = run_ranks(
                job, placement, recorder, started, model.assets.files, inputs.check_before_start
            )
        except Stopped as stop:
            saved = f"stopped and saved in {out}: the same command resumes the run"
            raise Stopped(str(stop) or saved) from None
        finally:
            recorder.close(succeeded=bool(events))
        inputs.check_after_end()
    if "plan" not in events:  # only the first machine hears of the steps
        return
    best = events.get("best", {})
    if best.get("stopped_early"):
        display.say(f"stopped early, after {settings.patience} evaluation(s) with no gain")
    if best and (settings.keep_best or settings.patience):
        display.say(f"the lowest eval loss is {best['eval_loss']:.4f}, of step {best['step']}")
    if settings.keep_best and (record := out / "best/best.json").exists():
        kept = read_object(record)  # an earlier command may have kept another
        display.say(f"{record.parent} holds step {kept['step']}, at {kept['eval_loss']:.4f}")
    steps_done = _steps_done(events, settings)
    if steps_done == events["plan"]["total_steps"] or best.get("stopped_early"):
        if BASE_CONFIG_NAME in model.assets.files:
            display.warn(loading_advice(out / "final"))
        display.say(
            f"finished: the {'adapter' if model.lora.rank else 'model'} is in {out / 'final'}"
        )
    else:
        display.say(f"saved after step {steps_done}: without --stop-after the run goes on")


def _stop_ids(model: Model, prompts: Prompts) -> list[int]:
    own = [prompts.tokenizer.eos_token_id] if prompts.tokenizer else []
    return sorted({*model.assets.stop_ids(), *own} - {None})


def _facts_for_card(settings: Settings, job: dict[str, Any]) -> dict[str, Any]:
    """Of a file, only its name."""
    names = (
        "objective",
        "optimizer",
        "lr",
        "lr_schedule",
        "weight_decay",
        "global_batch",
        "seq_len",
        "seed",
    )
    data = [
        Path(source).name
        if source.startswith(("/", ".", "~")) or Path(source).exists()
        else without_secrets(source)
        for source in settings.data or ()
    ]
    return {"--data": data} | {flag_of(name): job[name] for name in names}


def _steps_done(events: dict[str, Event], settings: Settings) -> int:
    """Of a job whose ranks have all succeeded."""
    plan = events["plan"]
    last = plan["total_steps"] if settings.stop_after is None else settings.stop_after
    return int(min(max(plan["steps_done"], last), plan["total_steps"]))


def _warn_of_base(model: Model, settings: Settings, display: Display) -> None:
    """An adapter's config has only a name for its base, so a copy cannot be told from another."""
    base = model.adapter and base_of(model.adapter)
    if base and Path(str(base)).name != Path(model.source["name"]).name:
        display.warn(f"--adapter was trained on {base}, and --model is {settings.model}")
    if model.lora.rank and settings.from_scratch:
        display.warn("with LoRA, --from-scratch leaves the base random, and no export holds it")


def place_and_check(settings: Settings, model: Model, display: Display) -> Placement:
    placement = place(settings, model.machine)
    settings.check_mesh(placement.ranks)
    if placement.shares_gpus:
        display.warn(f"{placement.nproc} ranks share {model.machine['gpus']} GPU(s), which is slow")
    return placement
